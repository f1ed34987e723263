"""Tests the replay of an engine's steps against a plain reference, and the fit of their times."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from cotenant.common.errors import InputError
from cotenant.planning.latency.requests import Recording, Requests, ServerLimits, Timings
from cotenant.planning.latency.steps import StepModel, fit_steps

GPU = StepModel(0.012, 4e-5, 2e-5, 6e-8, 1e-9, 0.003, 0.0, 0.002, 1.0)
CPU = StepModel(0.012, 0.005, 0.006)


def requests_of(rows, concurrency=None):
    arrival_s, inputs, outputs = np.array(rows, float).reshape(-1, 3).T
    return Requests(arrival_s, inputs.astype(int), outputs.astype(int), concurrency)


def poisson(seed, count, rate, longest=(2000, 400), concurrency=None):
    random = np.random.default_rng(seed)
    lengths = (random.integers(1, most + 1, count) for most in longest)
    return Requests(np.cumsum(random.exponential(1 / rate, count)), *lengths, concurrency)


class Reference:
    """The same scheduler in plain Python, one step and one request at a time."""

    def __init__(self, model, requests, limits):
        self.model, self.limits = model, limits
        self.all = [
            SimpleNamespace(arrival=at, held=prompt, total=prompt + reply, first=None, cached=0)
            for at, prompt, reply in zip(*requests[:3], strict=True)
        ]
        sent = requests.concurrency or len(self.all)
        self.waiting, self.unsent, self.running = self.all[:sent], self.all[sent:], []
        self.now = self.scheduled_at = -math.inf
        self.just_ended = self.preemptions = 0
        while self.waiting or self.running:
            self.step()

    def free(self):
        return (self.limits.kv_cache_tokens or math.inf) - sum(r.held + 8 for r in self.running)

    def admit(self):
        if not self.waiting:
            return False
        head = self.waiting[0]
        taken = len(self.running) + (self.just_ended if self.model.lookahead else 0)
        is_known = hasattr(head, "left") or head.arrival + self.model.delay_s < self.scheduled_at
        slots = min(self.limits.max_sequences, self.limits.batch_tokens or math.inf)
        if self.running and not (is_known and taken < slots and head.held + 8 <= self.free()):
            return False
        head.left = head.held - max(head.cached, 0)
        self.running.append(self.waiting.pop(0))
        return True

    def make_room(self):
        before = self.preemptions
        while self.free() < sum(r.left == 0 for r in self.running) and len(self.running) > 1:
            for other in self.waiting:
                other.cached = 0
            newest = self.running.pop()
            newest.cached = (newest.held - 1 - newest.left) * self.limits.prefix_caching
            self.waiting.insert(0, newest)
            self.preemptions += 1
        return self.preemptions > before

    def step(self):
        model = self.model
        if not self.running:
            self.scheduled_at = self.now
            self.now = max(self.now, self.waiting[0].arrival + model.delay_s)
        preempted = self.make_room()
        decoding = [r for r in self.running if r.left == 0]
        seconds = sum(model.sequence_s + model.context_token_s * r.held for r in decoding)
        for request in decoding:
            request.held += 1
        for request in self.waiting[:1]:
            request.cached -= len(decoding)
        tokens, budget = len(decoding), self.limits.batch_tokens or math.inf
        while tokens < budget and (
            any(r.left for r in self.running) or (not preempted and self.admit())
        ):
            request = self.running[-1]
            chunk = min(request.left, budget - tokens)
            seconds += model.token_pair_s * chunk * (request.held - request.left + chunk / 2)
            tokens, request.left = tokens + chunk, request.left - chunk
            request.held += request.left == 0
        seconds += model.step_s + model.token_s * tokens + model.doubling_s * math.log2(tokens)
        seconds += model.prefill_step_s * (tokens > len(decoding))
        self.now += seconds
        self.scheduled_at = self.now - model.lookahead * seconds
        self.deliver()

    def deliver(self):
        for request in self.running:
            if request.left == 0 and request.first is None:
                request.first = self.now
        ended = [r for r in self.running if r.held == r.total]
        self.running = [r for r in self.running if r.held < r.total]
        self.just_ended = len(ended)
        for request in ended:
            request.end = self.now
            if self.unsent:
                previous = self.all[-len(self.unsent) - 1]
                self.unsent[0].arrival = max(self.now, previous.arrival)
                self.waiting.append(self.unsent.pop(0))


def test_the_kernel_agrees_with_a_replay_of_every_step():
    preemptions = 0
    for seed in range(150):
        random = np.random.default_rng(seed)

        def pick(*options, random=random):
            return options[random.integers(len(options))]

        times = random.uniform(0, [0.01, 1e-3, 1e-3, 1e-5, 1e-6, 0.01, 0.002, 0.02])
        model = StepModel(*times, lookahead=pick(0.0, 0.5, 1.0))
        limits = ServerLimits(
            pick(1, 3, 16), pick(None, 2, 24), pick(None, 100, 250), pick(False, True)
        )
        requests = poisson(seed, 25, pick(1, 10, 100), (50, 40), pick(None, None, 1, 6))
        reference = Reference(model, requests, limits)
        preemptions += reference.preemptions
        expected = np.array([(r.arrival, r.first, r.end) for r in reference.all]).T
        np.testing.assert_allclose(model.replay(requests, limits), expected, err_msg=str(seed))
    assert preemptions > 100


def test_a_long_prompt_is_cut_into_chunks_that_slow_the_decoding_request():
    requests = requests_of([(0, 1, 4), (0.5, 18, 1)])
    timings = StepModel(1.0, 0.1).replay(requests, ServerLimits(2, batch_tokens=10))
    # The steps have 1, 10, 10 and 1 tokens.
    assert timings.first_token_s == pytest.approx([1.1, 5.1])
    assert timings.end_s == pytest.approx([6.2, 5.1])


def test_a_full_cache_preempts_the_newest_request_which_then_prefills_again():
    model, requests = StepModel(1.0, 0.01), requests_of([(0, 40, 30), (0, 40, 30)])
    ends = [
        model.replay(requests, limits).end_s[1]
        for limits in (
            ServerLimits(2),
            ServerLimits(2, None, 130, True),
            ServerLimits(2, None, 130),
        )
    ]
    assert ends[0] + 10 < ends[1] < ends[2]


def test_a_closed_loop_sends_a_request_when_one_ends():
    timings = StepModel(1.0, 0.0).replay(requests_of([(5, 9, 2)] * 3, 1), ServerLimits(4))
    assert np.array(timings).tolist() == [[5, 7, 9], [6, 8, 10], [7, 9, 11]]


def test_no_requests_have_no_timings():
    assert GPU.replay(requests_of([]), ServerLimits(4)).end_s.size == 0


def test_a_slowed_model_takes_that_many_times_as_long():
    requests, limits = poisson(0, 50, 5), ServerLimits(8, 512)
    later = requests._replace(arrival_s=2 * requests.arrival_s)
    np.testing.assert_allclose(
        GPU.slowed(2).replay(later, limits), 2 * np.array(GPU.replay(requests, limits))
    )


@pytest.mark.parametrize(
    ("requests", "limits"),
    [
        (requests_of([(0, 90, 20)]), ServerLimits(4, kv_cache_tokens=100)),
        (requests_of([(0, 9, 2)]), ServerLimits(0)),
        (requests_of([(0, 9, 2)], concurrency=0), ServerLimits(4)),
        (requests_of([(math.nan, 9, 2)]), ServerLimits(4)),
    ],
)
def test_requests_that_no_server_could_answer_are_refused(requests, limits):
    with pytest.raises(InputError):
        GPU.replay(requests, limits)


def recorded(model, requests, limits, noise=0.0, seed=0):
    arrival, first, end = model.replay(requests, limits)
    factors = np.random.default_rng(seed).lognormal(0, noise, (2, len(end)))
    noisy_first = arrival + (first - arrival) * factors[0]
    timings = Timings(arrival, noisy_first, noisy_first + (end - first) * factors[1])
    return Recording(requests, timings, np.ones(len(end), bool))


def mean_latencies(model, requests, limits):
    latencies = model.replay(requests, limits).latencies(requests.output_tokens)
    return [np.nanmean(ms) for ms in (latencies.ttft_ms, latencies.itl_ms, latencies.latency_ms)]


@pytest.mark.parametrize("model", [GPU, GPU._replace(doubling_s=0.003, lookahead=0.0)])
@pytest.mark.parametrize("cache", [None, 30_000])
def test_a_fit_at_two_rates_predicts_a_third(model, cache):
    limits = ServerLimits(64, 2048, cache)
    fitted = fit_steps([recorded(model, poisson(1, 150, r), limits) for r in (1, 12)], limits)
    unseen = poisson(2, 1000, 3)
    assert mean_latencies(fitted, unseen, limits) == pytest.approx(
        mean_latencies(model, unseen, limits), rel=0.05
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_few_noisy_requests_of_one_length_give_a_usable_model(seed):
    limits = ServerLimits(4)
    loops = [requests_of([(0, 46, 8)] * 16, users) for users in (1, 2, 4)]
    fitted = fit_steps([recorded(CPU, loop, limits, 0.15, seed) for loop in loops], limits)
    assert min(fitted) >= 0
    unseen = requests_of([(at, 46, 8) for at in poisson(seed, 1000, 1.2).arrival_s])
    assert mean_latencies(fitted, unseen, limits) == pytest.approx(
        mean_latencies(CPU, unseen, limits), rel=0.2
    )


@pytest.mark.parametrize("output_tokens", [1, 8])
def test_one_user_gives_no_delay_that_would_hide_the_engines_work(output_tokens):
    limits, loop = ServerLimits(4), requests_of([(0, 46, output_tokens)] * 12, 1)
    recording = recorded(CPU, loop, limits)
    fitted = fit_steps([recording], limits)
    assert fitted.delay_s < 0.001
    np.testing.assert_allclose(fitted.replay(loop, limits), recording.timings, rtol=0.01)


def test_of_many_recordings_the_one_at_the_heaviest_load_is_fitted():
    limits = ServerLimits(8)
    alone, busy = (recorded(CPU, requests_of([(0, 46, 8)] * 16, n), limits) for n in (1, 8))
    fitted = fit_steps([alone] * 7 + [busy] + [alone] * 22, limits)
    assert mean_latencies(fitted, busy.requests, limits) == pytest.approx(
        mean_latencies(CPU, busy.requests, limits), rel=0.03
    )


def test_a_fit_reads_only_the_measured_timings_and_needs_some():
    limits = ServerLimits(16)
    whole = recorded(GPU, poisson(3, 60, 4), limits)
    part = whole._replace(is_measured=np.arange(60) < 30)
    erased = part._replace(timings=Timings(*np.where(part.is_measured, whole.timings, np.nan)))
    assert fit_steps([part], limits) == fit_steps([erased], limits)
    for is_measured in (np.zeros(60, bool), np.ones(60, bool)):
        with pytest.raises(InputError):
            fit_steps([erased._replace(is_measured=is_measured)], limits)
