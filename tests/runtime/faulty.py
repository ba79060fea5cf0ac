"""A store that fails on demand."""


class Crash(BaseException):
    pass


class Faulty:
    """A store that fails at its `fuse`th edge of a call. After a crash, it stays down."""

    def __init__(self, store):
        self.store, self.fuse, self.error, self.workers = store, -1, Crash, []

    def edge(self):
        if self.fuse == 0:
            self.fuse = 0 if self.error is Crash else -1
            raise self.error()
        self.fuse -= 1

    def __getattr__(self, name):
        def call(*args, **options):
            if name == "holds":
                return self.store.holds(*args)
            self.edge()
            result = getattr(self.store, name)(*args, **options)
            self.workers += [result] if name == "join" else []
            self.edge()
            return result

        return call

    def die(self):
        for worker in self.workers:
            self.store.leave(worker)
        self.store.close()
