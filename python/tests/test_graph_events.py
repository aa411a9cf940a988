"""What a graph adds to a worker's events."""

GRAPH = "{name: g, walks: {w: {node: n}}, placement: {nodes: n, workers: a}} # %d"


def test_deploying_and_replacing_a_graph_loses_no_event(a, tmp_path):
    for version in range(3):
        (tmp_path / "g").write_text(GRAPH % version)
        a.deploy(tmp_path / "g", replace=True)
        events = a.status()["events"]  # which publishes what is pending
    assert events["reducer_rejected"] == 0 and not any(events["lost"].values())
