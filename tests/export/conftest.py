from torch_fixtures import command, quick_tracing, shared_exports  # noqa: F401
