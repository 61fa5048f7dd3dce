"""A name that only points at a thing is shown to the approver, and a secret's name is not."""

from callgate import Gate, Tool

POINTERS = """card_id from_card_id creditCardId gift_card_ids CARDID card_list_id card_uuid card_last4 card_brand
card_description num_cards api_key_id access_key_id api_key_name private_key_path credential_id credential_type
authorization_id token_id token_type token_count token_expires_at next_page_token password_policy password_length
secret_arn secret_version cookie_domain otp_status connection_string_name""".split()  # noqa: SIM905
SECRETS = """card card_number id_card card_token card_expiry num_card access_token id_token secret_id session_token_id
password_reset_id password_reset_url passwords_by_id pin_for_card_id password_for_key_name secret_maiden_name api_key
secret_access_key authorization_code password_hash ssn_last4 ssn_id pin_number id_비밀번호 cookie_value""".split()  # noqa: SIM905


def test_only_secrets_are_hidden_from_the_approver():
    sent = dict.fromkeys([*POINTERS, *SECRETS], "4171")
    with Gate([Tool.from_schema("act", "", {}, lambda *_: True)], ledger="sqlite://") as gate:
        assert gate.call_sync("act", sent, user="u").masked_arguments == sent | dict.fromkeys(SECRETS, "***")
