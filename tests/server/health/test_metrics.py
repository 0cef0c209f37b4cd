from jetfleet_server.health.metrics import label_names


def test_a_label_key_keeps_its_plain_metric_name_until_it_meets_another():
    assert label_names({"rack-id"}) == {"rack-id": "label_rack_id"}
    assert len(set(label_names({"a.b", "a-b", "a_b", "a_dot_b", "a.dot.b"}).values())) == 5
