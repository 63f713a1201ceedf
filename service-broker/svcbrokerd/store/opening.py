"""Opens the store that the configuration names."""

from flowsig.runtime.settings import Settings
from svcbrokerd.store import Store
from svcbrokerd.store.sqlite import SqliteStore


def open_store(own: Settings) -> Store:
    """Returns etcd if `[svcbrokerd] etcd` is set, and SQLite otherwise."""
    if own.svcbrokerd.etcd:
        from svcbrokerd.store.etcd import EtcdStore

        return EtcdStore(own.svcbrokerd)
    return SqliteStore(own.sigmgr.state_dir)
