"""Requests whose JPEGs the GPU decodes, in one process and through a worker's link."""

import base64

import numpy as np
import pytest

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.backends.decoding import codec
from dfbnet.engines.backends.devices import cuda_lane
from dfbnet.engines.images import gpu_share
from dfbnet.engines.images.jpeg import for_gpu
from dfbnet.engines.model import Model
from dfbnet.server.settings import Settings
from helpers import PREPROCESSING, certify_by_hand, encode, jpegs_of, with_no_table
from standin import can_decode

pytestmark = can_decode


@pytest.fixture
def served(stand_in, bundle, known_costs, in_process, monkeypatch):
    """Runs `scenario(client, gpu)` with these options of the server."""
    gpu = stand_in("cuda-bindings")
    monkeypatch.setattr(cuda_lane, "_WORTH_A_CALL", 0)

    def serve(scenario, bundle=bundle, **options):
        loading = Settings(bundles=[bundle], backend="onnxruntime", **options).model_options
        model = Model.load(bundle, **loading)
        gpu.forget()
        return in_process(model, lambda client: scenario(client, gpu), **options)

    return serve


def test_each_image_gets_the_cpus_answer_or_its_error(served, bundle, pixels):
    files = jpegs_of(pixels[:6])
    broken = with_no_table(files[1])
    (large,) = jpegs_of(pixels[:1], side=60)
    images = [*files, encode(pixels[0]), broken, large]

    async def scenario(client, gpu):
        texts = [base64.b64encode(image).decode() for image in images]
        batch = await client.post("/classify/batch?thresholds=1,1,0", json={"images": texts})
        alone = await client.post("/classify", content=broken)
        metrics, model = (await client.get("/metrics")).text, (await client.get("/model")).json()
        return batch.json()["results"], alone.status_code, metrics, model

    results, status, metrics, model = served(scenario, decode_on="gpu", max_pixels=3000)
    with Classifier.load(bundle, device="cpu") as classifier:
        expected = [item.confidence for item in classifier.classify(images[:7], "1,1,0")]
    assert [item["confidence"] for item in results[:7]] == pytest.approx(expected, abs=1e-4)
    assert [item["error"]["code"] for item in results[7:]] == ["bad_image", "image_too_large"]
    assert (status, model["decode_on"]) == (400, "gpu")
    for result, count in (("decoded", 6), ("declined", 2)):
        assert f'gpu_jpegs_total{{model="{model["name"]}",result="{result}"}} {count}.0' in metrics


def test_the_cores_keep_a_lone_photo_and_their_share_of_many(served, pixels, monkeypatch):
    monkeypatch.setattr(gpu_share, "_SMALLEST_FILE", 0)
    files = jpegs_of(pixels[:10])

    async def scenario(client, gpu):
        assert (await client.post("/classify", content=files[0])).is_success
        assert gpu.decoded == []
        for _ in range(2):
            reply = await client.post("/classify/batch", files=[("file", file) for file in files])
            assert all("label" in item for item in reply.json()["results"])
        return gpu.decoded

    assert sorted(served(scenario, decoders=2)) == sorted(files[4:] * 2)


def test_the_budget_holds_against_a_decoder_that_changes_the_full_models_answer(
    served, own_bundle, pixels, monkeypatch
):
    files = jpegs_of(pixels)
    with Classifier.load(own_bundle, device="cpu", main_only=True) as full:
        wanted = [item.class_id for item in full.classify(files)]
    other = files[next(n for n, class_id in enumerate(wanted) if class_id != wanted[0])]

    async def scenario(client, gpu):
        (decoder,) = {
            type(item) for item in client.host.models.find(None)._running[0].chains.decoders
        }
        decode, (stranger,) = decoder.decode, [for_gpu(other, PREPROCESSING)]
        monkeypatch.setattr(
            decoder, "decode", lambda self, own: decode(self, [stranger] * len(own))
        )
        answers = []
        for _ in range(8):
            gpu.decoded.clear()
            reply = await client.post("/classify/batch", files=[("file", files[0])] * 40)
            answers.append([item["class_id"] for item in reply.json()["results"]])
        return np.array(answers), gpu.decoded, (await client.get("/model")).json()["steering"]

    certify_by_hand(own_bundle, (1.0, 1.0, 0.0), bound=0.001, decoder=codec.codec_name())
    answers, decoded_last, budget = served(scenario, own_bundle, decode_on="gpu")
    assert 0 < (answers != wanted[0]).sum() <= budget["slack"] + 40
    assert ((answers[-1] == wanted[0]).all(), decoded_last, budget["alarm"]) == (True, [], True)


def test_exact_resize_and_a_shadow_keep_decoding_on_the_cpu(bundle):
    assert Settings(bundles=[bundle], max_disagreement=0.02).model_options["decode_on"] == "auto"
    assert Settings(bundles=[bundle], shadow=True).model_options["decode_on"] == "cpu"
    assert Settings(bundles=[bundle], exact_resize=True).model_options["decode_on"] == "cpu"
    with pytest.raises(DfbnetError, match="takes no --decode-on gpu"):
        _ = Settings(bundles=[bundle], exact_resize=True, decode_on="gpu").model_options
