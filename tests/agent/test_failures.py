"""The budget of failures. The model is scripted."""

from callgate import Agent, Gate, ToolError, tool
from callgate.testing import ScriptedModel, call, http_error


async def test_a_step_counts_as_one_failure_however_often_its_run_is_resumed():
    @tool(effect="read")
    def look_up() -> int:
        """Find nothing."""
        raise ToolError("Not found.")

    model = ScriptedModel(call("look_up"), *[http_error(500)] * 5, "There is none.")
    agent = Agent(model, Gate([look_up], ledger="sqlite://"))
    run = await agent.run("Look it up.", user="u1")
    while run.status == "failed":
        run = await agent.resume(run.id)
    assert (run.status, run.reason) == ("done", None)
