from histovault.plugin import hookimpl


@hookimpl
def register_encoders() -> list:
    return []
