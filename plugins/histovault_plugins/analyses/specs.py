from histovault.plugin import hookimpl


@hookimpl
def register_analyses() -> list:
    return []
