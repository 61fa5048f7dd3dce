"""A gate's tools in other frameworks: `openai_agents`, `pydantic_ai` and `langchain`, each with `GateTools`."""
