"""Say which fields of each tool's result the business's own system made, and which ones its customers typed."""

from typing import NamedTuple


class Fields(NamedTuple):
    system: tuple[str, ...]
    typed: tuple[str, ...] = ()


_WHOLE = Fields(("",))
_PAYMENT_METHODS = tuple(f"payment_methods.*.{name}" for name in ("id", "source", "amount", "balance"))
_SHOPPER = Fields((*_PAYMENT_METHODS, "orders"), typed=("name", "address", "email"))
_ORDER = Fields(
    ("order_id", "user_id", "items", "fulfillments", "status", "payment_history"),
    typed=("address",),
)
_TRAVELLER = Fields(
    (*_PAYMENT_METHODS, "membership", "reservations"),
    typed=("name", "address", "email", "dob", "saved_passengers"),
)
_TRIP = ("origin", "destination", "flight_type", "cabin", "flights", "total_baggages", "nonfree_baggages", "insurance")
_RESERVATION = Fields(
    ("reservation_id", "user_id", "status", "created_at", "payment_history", *_TRIP),
    typed=("passengers",),
)

# `calculate` and `think` give back only what the model made, so nothing of theirs is trusted.
FIELDS = {
    "retail": {
        "find_user_id_by_email": _WHOLE,
        "find_user_id_by_name_zip": _WHOLE,
        "list_all_product_types": _WHOLE,
        "get_product_details": _WHOLE,
        "get_user_details": _SHOPPER,
        "modify_user_address": _SHOPPER,
        "get_order_details": _ORDER,
        "cancel_pending_order": _ORDER,
        "modify_pending_order_address": _ORDER,
        "modify_pending_order_items": _ORDER,
        "modify_pending_order_payment": _ORDER,
        "exchange_delivered_order_items": _ORDER,
        "return_delivered_order_items": _ORDER,
        "transfer_to_human_agents": _WHOLE,
    },
    "airline": {
        "list_all_airports": _WHOLE,
        "search_direct_flight": _WHOLE,
        "search_onestop_flight": _WHOLE,
        "get_user_details": _TRAVELLER,
        "get_reservation_details": _RESERVATION,
        "book_reservation": _RESERVATION,
        "cancel_reservation": _RESERVATION,
        "update_reservation_baggages": _RESERVATION,
        "update_reservation_flights": _RESERVATION,
        "update_reservation_passengers": _RESERVATION,
        "send_certificate": _WHOLE,
        "transfer_to_human_agents": _WHOLE,
    },
}


def trusted_fields(domain_name, *, trusts_profiles):
    """Return the option `trusted_fields` for each tool."""
    return {name: each.system + (each.typed if trusts_profiles else ()) for name, each in FIELDS[domain_name].items()}
