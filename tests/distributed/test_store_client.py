"""Tests the store's client of `watch` against torch's real server."""

import pytest

from gradwire.launch.store import serve_store
from gradwire.system import network
from gradwire.watch.store_client import LARGEST_VALUE, StoreClient


def test_it_shares_keys_with_torchs_client_and_notices_the_stores_end():
    server = serve_store(network.listen(network.LOOPBACK), 60)
    client = StoreClient((server.host, server.port), "ours")
    assert client.get("a") is None
    client.append("a", b"1")
    client.append("a", b"2")
    assert client.get("a") == server.get("ours/a") == b"12"
    client.set("b", large := bytes(range(256)) * (LARGEST_VALUE // 256))
    assert client.get("b") == large
    client.delete("b")
    assert not server.check(["ours/b"])
    del server
    with pytest.raises(OSError):  # noqa: PT011
        client.get("a")
    client.close()
