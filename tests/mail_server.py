"""A mail server on a loopback port, which keeps what it is sent."""

import asyncio
import email
import email.policy
import threading

from aiosmtpd.smtp import SMTP


class Mailbox:
    """While `is_down`, it refuses each mail as a busy server would."""

    def __init__(self):
        self.is_down, self._mails = False, []
        self._loop = asyncio.new_event_loop()
        serving = self._loop.create_server(lambda: SMTP(self, hostname="test", loop=self._loop), "127.0.0.1", 0)
        self._server = self._loop.run_until_complete(serving)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()

    def url(self, name):
        """Return the Apprise URL that writes to this person."""
        port = self._server.sockets[0].getsockname()[1]
        return f"mailto://127.0.0.1:{port}?from=gate@example.com&to={name}@example.com"

    def of(self, name):
        return [mail for recipients, mail in self._mails if recipients == [f"{name}@example.com"]]

    def subjects(self, name):
        return sorted(mail["Subject"] for mail in self.of(name))

    async def handle_DATA(self, server, session, envelope):
        if self.is_down:
            return "451 Try again later"
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self._mails.append((envelope.rcpt_tos, mail))
        return "250 OK"
