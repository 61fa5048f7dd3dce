"""Who answers for calls in the tests."""

from callgate import User

APPROVER = User("lead", roles=["approver"])
