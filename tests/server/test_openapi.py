"""Requests that Schemathesis makes from the OpenAPI schema, valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from helpers import serving

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def operations(bundle):
    with serving(bundle) as client:
        document = client.get("/openapi.json").json()
        # With any other name, a request would get no further than 404.
        document["paths"]["/v2/models/{name}/infer"]["post"]["parameters"][0]["schema"] = {
            "const": "tiny-fp32"
        }
        schema = schemathesis.openapi.from_dict(document)
        schema.config.update(base_url=str(client.base_url))
        yield [result.ok() for result in schema.get_all_operations()]


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.slow
def test_no_request_gets_a_500_or_an_undocumented_answer(operations, mode):
    tried = set()
    for operation in operations:
        takes_body = bool(operation.body)
        if not takes_body and mode == schemathesis.GenerationMode.NEGATIVE:
            continue

        @given(operation.as_strategy(generation_mode=mode))
        @settings(max_examples=60 if takes_body else 8, suppress_health_check=list(HealthCheck))
        def check(case):
            tried.add(case.path)
            case.call_and_validate(checks=CHECKS)

        check()
    assert {"/classify", "/classify/batch", "/v2/models/{name}/infer"} <= tried
