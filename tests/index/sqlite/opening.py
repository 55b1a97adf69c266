from pipeline.index.sqlite.index import SqliteIndex, prepare


def connect(config, clock):
    prepare(config)
    return SqliteIndex(config, clock=clock)
