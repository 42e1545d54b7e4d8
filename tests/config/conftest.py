from tests.isolation import project

__all__ = ["project"]
