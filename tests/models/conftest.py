from torch_fixtures import command, quick_tracing  # noqa: F401
