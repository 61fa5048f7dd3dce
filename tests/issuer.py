"""An identity provider on loopback: metadata, keys, client registration, and the authorization code flow with PKCE.

It has no sign-in page. Whoever comes to authorize is the person whose claims are in `signed_in`.
"""

import base64
import hashlib
import secrets
import time
from functools import cache
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from service.rig import Endpoint

_CURVES = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}


@cache
def _rsa_key(bits):
    return rsa.generate_private_key(65537, bits)  # It is slow, so all RSA keys of one size are the same.


class SigningKey:
    def __init__(self, algorithm="ES256", key_id="random", bits=2048):
        self.algorithm, self.id = algorithm, secrets.token_hex(4) if key_id == "random" else key_id
        if algorithm in _CURVES:
            self.private = ec.generate_private_key(_CURVES[algorithm]())
        else:
            self.private = ed25519.Ed25519PrivateKey.generate() if algorithm == "EdDSA" else _rsa_key(bits)
        self.published = jwt.get_algorithm_by_name(algorithm).to_jwk(self.private.public_key(), as_dict=True)
        self.published |= _given(kid=self.id)


class Issuer(Endpoint):
    """Use it in a `with`. `issuer` is its URL. `failure`, if it is set, is the answer to every request."""

    def __init__(self, path="", metadata_path=None):
        super().__init__(self._answer)
        self.issuer, self.keys, self.failure = self.url + path, [SigningKey()], None
        self.metadata_path = metadata_path or f"/.well-known/oauth-authorization-server{path.rstrip('/')}"
        self.metadata = {
            "issuer": self.issuer,
            "jwks_uri": f"{self.url}/keys",
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register",
            "response_types_supported": ["code"],
            "grant_types_supported": ["authorization_code"],
            "token_endpoint_auth_methods_supported": ["none"],
            "code_challenge_methods_supported": ["S256"],
        }
        self.signed_in, self.authorizations, self.issued = {"sub": "alice"}, [], []
        self._codes = {}

    @property
    def key_fetches(self):
        return sum(received.path == "/keys" for received in self.received)

    def token(self, audience, *, key=None, header=None, **claims):
        """Return an access token, signed with the newest key. A claim or header that is None is left out."""
        key, now = key or self.keys[-1], int(time.time())
        claims = {"iss": self.issuer, "aud": audience, "sub": "alice", "iat": now, "exp": now + 600} | claims
        header = _given(kid=key.id) | {"typ": "at+jwt"} | (header or {})
        return jwt.encode(_given(**claims), key.private, key.algorithm, header)

    def _answer(self, received):
        if self.failure:
            return self.failure()
        target = urlsplit(received.path)
        match target.path:
            case self.metadata_path:
                return 200, self.metadata
            case "/keys":
                return 200, {"keys": [key.published for key in self.keys]}
            case "/register":
                return 201, received.json | {"client_id": secrets.token_hex(8)}
            case "/authorize":
                return self._authorize(dict(parse_qsl(target.query)))
            case "/token":
                return self._exchange(dict(parse_qsl(received.body.decode())))
        return 404, {"error": "not_found"}

    def _authorize(self, asked):
        code = secrets.token_hex(8)
        self.authorizations.append(asked)
        self._codes[code] = asked, self.signed_in
        return 302, {}, {"Location": f"{asked['redirect_uri']}?{urlencode({'code': code, 'state': asked['state']})}"}

    def _exchange(self, form):
        asked, person = self._codes.pop(form.get("code"), ({}, None))
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        is_same = all(form.get(name) == asked.get(name) for name in ("client_id", "redirect_uri", "resource"))
        if not (is_same and proof.decode().rstrip("=") == asked.get("code_challenge")):
            return 400, {"error": "invalid_grant"}
        self.issued.append(self.token(asked.get("resource"), scope=asked.get("scope"), **person))
        return 200, {"access_token": self.issued[-1], "token_type": "Bearer", "expires_in": 600}


def _given(**values):
    return {name: value for name, value in values.items() if value is not None}
