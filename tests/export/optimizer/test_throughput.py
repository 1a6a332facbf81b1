"""From files to answers: the proof of the GPU's decoder, and the figure that `optimize` prints."""

from functools import partial

import numpy as np
import pytest

from dfbnet.engines.backends.decoding.selection import PROBES
from dfbnet.engines.calibration.trials import ThresholdTrial
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.evaluation.timing import Effort
from dfbnet.engines.jobs import end_to_end
from dfbnet.engines.jobs.end_to_end import EndToEnd, Throughput, cores_needed, evenly_mixed
from dfbnet.engines.runtime.tasks import task_of
from dfbnet.export.optimizer import pipeline, throughput
from dfbnet.export.optimizer.summary import summarise_optimize
from helpers import encode, metadata_of
from standin import can_decode


@pytest.fixture
def jpegs(photos, tmp_path):
    (folder := tmp_path / "jpegs").mkdir()
    for number, photo in enumerate(photos):
        (folder / f"{number}.jpg").write_bytes(encode(photo, "JPEG", quality=95))
    return folder


@can_decode
@pytest.mark.slow
def test_the_proof_counts_what_the_gpus_decoder_changes(
    stand_in, run_job, jpegs, costs, only_small, photos, tmp_path
):
    gpu, costs.by_word["small"] = stand_in("cuda-bindings"), 0.05
    job = partial(run_job, data=jpegs, backend="onnxruntime", max_disagreement=0.2, train_minutes=0)
    sound = job().certificate
    assert sound.decoder.startswith("nvImageCodec")

    # A decoder that passes its probes, and takes every tenth red image for a green one.
    probes = [probe.read_bytes() for probe in PROBES.iterdir()]
    wrong = [(jpegs / f"{number}.jpg").read_bytes() for number in range(0, len(photos), 30)]
    gpu.mistakes = dict.fromkeys(wrong, (jpegs / "1.jpg").read_bytes())
    gpu.forget()
    faulty = job(out=tmp_path / "faulty").certificate
    tested = [file for file in gpu.decoded if file not in probes]
    assert len(tested) == faulty.tested
    assert faulty.observed == pytest.approx(sound.observed + np.isin(tested, wrong).mean())
    assert faulty.observed > sound.observed

    # On a full GPU the CPU decodes in its place, which proves nothing of it.
    gpu.declines = lambda file: file not in probes
    assert job(out=tmp_path / "full").certificate.decoder is None

    on_cpu = job(out=tmp_path / "cpu", decode_on="cpu").certificate
    assert (on_cpu.decoder, on_cpu.observed) == (None, sound.observed)


def test_an_image_counts_once_if_either_decoder_changes_it_or_loses_its_flag():
    task = task_of(metadata_of(2, flags=[{"class_id": 1, "above": 0.5}]))
    no, yes = [0.9, 0.1], [0.1, 0.9]
    on_cpu = ExitAnswers.from_scores(np.float32([[no, no, yes, no], [no, yes, yes, yes]]), task)
    on_gpu = ExitAnswers.from_scores(np.float32([[no, yes, no, no], [no, yes, no, yes]]), task)
    record = ExitAnswers(on_cpu.confidences, on_cpu.decisions, task, gpu_decoded=on_gpu)
    # Its own full model agrees with the GPU's third answer, but the user's does not.
    trial = ThresholdTrial.run((0, 0), record, None)
    assert trial.losses.tolist() == trial.lost_flags[:, 0].tolist() == [0, 1, 1, 1]
    assert ThresholdTrial.run((1, 0), record.select(np.array([2, 3])), None).losses.tolist() == [
        1,
        0,
    ]


@pytest.mark.slow
def test_optimize_times_both_jobs_on_the_samples_files(
    run_job, jpegs, costs, only_small, monkeypatch
):
    quick = partial(end_to_end.measure_end_to_end, effort=Effort(seconds=0, rounds=2))
    monkeypatch.setattr(throughput, "measure_end_to_end", quick)
    monkeypatch.setattr(pipeline, "time_a_job", throughput.time_a_job)
    # By this clock, each run of the full model takes three seconds, and each of the cascade one.
    ticks = iter(np.cumsum([0, 3, 0, 1] * 3).tolist())
    monkeypatch.setattr(end_to_end, "perf_counter", lambda: next(ticks))
    costs.by_word["small"] = 0.05
    result = run_job(data=jpegs, train_minutes=0)
    assert (result.end_to_end_speedup, result.end_to_end.after.images_per_second) == (3, 16)
    assert result.end_to_end.after.gpu_hours is result.end_to_end.cores_needed is None
    assert "End to end      3.00x from files to answers" in summarise_optimize(result)


def test_the_summary_names_the_cores_that_would_end_the_wait_for_decoding():
    def job(rate):
        return Throughput(
            images_per_second=rate, gpu_hours=1e6 / 3600 / rate, core_hours=1, gpu_decoded=0.5
        )

    # Four cores decode 800 a second and the GPU as many, for a chain that could take 10,000.
    assert cores_needed(job(1600), 4, 0.005, 10_000) == 47
    assert cores_needed(job(9000), 4, 0.005, 10_000) is None
    assert cores_needed(job(1600), 64, 0.005, 10_000) is None
    timed = EndToEnd(before=job(1000), after=job(1600), cores=4, decode_ms=5, cores_needed=47)
    facts = throughput.throughput_facts(timed)
    assert facts["Per million"].startswith("0.278 GPU-hours without exits, and 0.174 with")
    assert facts["Decoding"].endswith("This is the bottleneck: about 47 cores would remove it")


def test_any_stretch_of_the_timed_files_has_the_samples_mix_of_exits():
    outcomes = np.repeat([0, 1], [770, 230])
    mixed = np.array(evenly_mixed(outcomes.tolist(), outcomes))
    assert {*np.convolve(mixed, np.ones(100, int), "valid").tolist()} <= {22, 23, 24}


@pytest.mark.parametrize(("latency", "rate"), [(1.6, 2200), (0.1, 5000), (0, 15), (0, 600)])
def test_a_warm_up_soon_finds_how_many_files_to_time(latency, rate):
    job, runs = end_to_end._Job(None, None, None), []

    def seconds_for_a_run():
        # The first run also starts the decoders.
        runs.append(latency + job.run_size / rate + (not runs))
        return runs[-1]

    job._label = seconds_for_a_run
    job.warm_up(3)
    assert sum(runs) < 12
    assert 3 <= seconds_for_a_run() < 4


def test_noise_near_its_aim_does_not_make_a_warm_up_overshoot():
    job, seconds_a_file = end_to_end._Job(None, None, None), iter([0.1, 0.08, 0.06, 0.08])
    runs = []
    job._label = lambda: runs.append(job.run_size * next(seconds_a_file)) or runs[-1]
    job.warm_up(3)
    assert runs[2] < runs[1] < 3 < runs[3] < 8
