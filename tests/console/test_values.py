from occurrent_saga.console.values import compare, inline


def changes(before, after):
    return [(it.path, it.before, it.after) for it in compare(before, after) if it.changed]


def login(password):
    return {"$type": "Login", "$hide": ["password"], "user": "ada", "password": password}


def test_a_change_is_found_by_its_path():
    before = {"$type": "Cart", "lines": ["tea"], "coupon": None, "seen": {"web": 1}}
    after = {"$type": "Cart", "lines": ["tea", "jam"], "coupon": "x", "seen": {"app": 1}}
    assert changes(before, after) == [
        ("lines[1]", None, '"jam"'),
        ("coupon", "null", '"x"'),
        ("seen.app", None, "1"),
        ("seen.web", "1", None),
    ]


def test_a_state_with_no_fields_differs_by_its_type():
    assert changes({"$type": "Open"}, {"$type": "Shut"}) == [("type", "Open", "Shut")]


def test_a_hidden_field_is_masked_whatever_it_holds_and_wherever_it_is():
    secret = login({"$type": "Key", "parts": ["hunter2"]})
    for value in (secret, [secret], {"a": secret}, {"$type": "tuple", "$value": [secret]}):
        shown = f"{inline(value)} {changes(None, value)} {changes(value, None)}"
        assert "hunter2" not in shown and "***" in shown


def test_a_huge_value_is_cut_short():
    assert len(inline("x" * 10**6)) == 2000
