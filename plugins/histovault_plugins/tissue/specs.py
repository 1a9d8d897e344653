from histovault.plugin import hookimpl


@hookimpl
def register_tissue_finders() -> list:
    return []
