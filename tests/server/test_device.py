"""A server stays on the device of its first load, and its learner plans for that device."""

import asyncio

import pytest

from dfbnet.engines.backends.devices.bindings_driver import BindingsDriver
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.errors import BackendError
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.server.core.loading import load_models
from dfbnet.server.core.local_host import LocalHost
from dfbnet.server.learning import coordinator
from dfbnet.server.learning.sampler import TrafficSampler
from dfbnet.server.settings import Settings
from helpers import certify_by_hand, edit_manifest

ON_THE_GPU = 'dfbnet_device_info{backend="tensorrt",device="cuda:0 (Stand-in)",model="tiny-fp32"} 1'


@pytest.fixture
def fake_gpu(stand_in):
    return stand_in("cuda-bindings")


@pytest.fixture
def serve(fake_gpu, own_bundle, known_costs):
    def run(scenario, **options):
        async def main():
            # As `dfbnet serve` gives a device that was not named.
            settings = Settings(bundles=[own_bundle], **{"device": (None,)} | options)
            host = LocalHost(load_models(settings), settings)
            async with host.running():
                return await scenario(host)

        return asyncio.run(main())

    return run


@pytest.mark.parametrize("lacks", ["memory", "a context"])
def test_a_reload_on_a_full_gpu_fails_and_the_server_stays_there(
    serve, fake_gpu, monkeypatch, lacks
):
    def refuse(*_):
        raise BackendError("the CUDA driver answered CUDA_ERROR_OUT_OF_MEMORY")

    async def scenario(host):
        with monkeypatch.context() as patch:
            if lacks == "memory":
                patch.setattr(BindingsDriver, "allocate", refuse)
            else:
                patch.setattr(fake_gpu, "is_taken", True)
            await host.reload()
        assert (host.reloads, host.models.find(None).model.gpu) == ({"ok": 0, "failed": 1}, 0)
        await host.reload()
        assert host.reloads == {"ok": 1, "failed": 1}
        assert ON_THE_GPU in (await host.metrics()).decode()

    serve(scenario)


def test_a_server_that_started_on_the_cpu_stays_there_too(serve, fake_gpu):
    async def scenario(host):
        fake_gpu.is_taken = False
        await host.reload()
        assert (host.reloads["ok"], host.models.find(None).model.gpu) == (1, None)
        assert 'device="cpu",model="tiny-fp32"} 1' in (await host.metrics()).decode()

    fake_gpu.is_taken = True
    serve(scenario)


@pytest.mark.parametrize(("gpus", "device"), [(1, "0"), (0, "cpu")])
def test_learners_are_told_the_device_that_serves(
    serve, fake_gpu, tmp_path, monkeypatch, gpus, device
):
    async def scenario(host):
        assert not await asyncio.to_thread(host.models.find(None).state.poll)

    fake_gpu.count, started = gpus, []
    monkeypatch.setattr(coordinator, "LearnerProcess", started.append)
    serve(scenario, learn=tmp_path / "sample")
    assert [str(launch.device) for launch in started] == [device]
    assert TrafficFolder.within(tmp_path / "sample", "tiny-fp32").read(
        LearnerConfig
    ).on_gpu is bool(gpus)


def test_a_version_that_was_proved_on_the_other_kind_of_device_does_not_go_live(
    fake_gpu, own_bundle, tmp_path
):
    def follows(device):
        settings = Settings(
            bundles=[own_bundle], learn=tmp_path / "s", external_learner=True, device=device
        )
        samples = TrafficSampler(TrafficFolder(tmp_path / "s"), 2**20, 1, True)
        try:
            return coordinator.LearningCoordinator(live, samples, settings).poll()
        finally:
            samples.close()

    live = Bundle.open(own_bundle)
    # As in int8, where a CPU has a graph of its own.
    segments = live.manifest.model_dump(mode="json")["segments"]
    segments[0]["cpu_file"] = segments[1]["file"]
    edit_manifest(own_bundle, segments=segments)
    certify_by_hand(own_bundle, (0.5, 0.5, 0.0))
    assert (follows("cpu"), follows(0)) == (True, False)
