from tests.sim.server import OpenAI

DIALECTS = {"openai": OpenAI}
