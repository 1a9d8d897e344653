from histovault.plugin import hookimpl


@hookimpl
def register_aggregators() -> list:
    return []
