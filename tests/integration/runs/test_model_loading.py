import sys

from counterfoil.verdicts.claims.model import built_in_model

from tests.support.gateway import bare, receipt_of, run


def test_importing_the_server_does_not_load_the_model():
    script = (
        "import counterfoil_admin.runtime.server\n"
        "from counterfoil.verdicts.claims.model import built_in_model\n"
        "print(built_in_model.cache_info().currsize)"
    )
    assert run("-c", script, program=sys.executable).stdout.strip() == "0"


def test_a_gateway_loads_the_model_only_for_its_first_run(serve):
    built_in_model.cache_clear()
    gateway = serve(bare())
    assert receipt_of(gateway.call("act"))
    assert built_in_model.cache_info().currsize == 0

    gateway.finish(gateway.open_run(task="Delete T-1."), "I deleted T-1.")
    assert built_in_model.cache_info().currsize == 1
