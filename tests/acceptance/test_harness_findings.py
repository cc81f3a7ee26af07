"""Quick tests of what the fault harness once found."""

import pytest

from harness import ApiError, eventually


def test_a_node_that_has_not_seen_the_catalog_does_not_call_a_table_unknown(own_cluster):
    late = own_cluster.nodes[2]
    late.kill()
    unseen = eventually(lambda: own_cluster.create({"id": "int64"}, name="unseen"))
    own_cluster.kill()
    late.start()
    eventually(lambda: late.send("GET", "/healthz")[0] == 200)
    with pytest.raises(ApiError) as refusal:
        unseen.via(late).query(consistency="local")
    assert refusal.value.code == "unavailable"
