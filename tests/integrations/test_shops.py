"""A short run of each shop. `python -m tests.integrations.shops 2000` makes a long one."""

import pytest

from tests.integrations.shops import SHOPS, Shop, run


@pytest.mark.parametrize(("framework", "database"), SHOPS)
def test_each_committed_order_has_one_saga_and_no_other_has_any(
    framework, database, site, request, tmp_path
):
    dsn = request.getfixturevalue("postgres_dsn") if database == "postgres" else None
    with Shop(framework, dsn, site, tmp_path) as shop:
        run(shop, orders=60, between_kills=20, until_shipped=dsn is None)
