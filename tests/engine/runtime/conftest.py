from tests.support.tiny_vision_model import model, vl  # noqa: F401
