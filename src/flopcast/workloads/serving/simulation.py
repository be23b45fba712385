"""Replicas behind a router, and the clients that send them requests, as one discrete-event simulation."""

from collections.abc import Callable
from heapq import heappop, heappush, heapreplace
from itertools import cycle
from math import inf

import numpy as np

from flopcast.base.num import Array
from flopcast.base.progress import count_done
from flopcast.job.schema import Routing
from flopcast.workloads.serving.kv_cache import MANY_BRANCHES, PrefixCache
from flopcast.workloads.serving.scheduler import Ledger, Policy, Requests, Run, Scheduler
from flopcast.workloads.serving.steps import StepTimer

# To find a whole prompt cached, a cache-aware router accepts a replica with this many more requests than the least
# loaded one, and this share more. Both are judgements: the routers of llm-d, Dynamo and SGLang each weigh it otherwise.
AFFINITY_REQUESTS, AFFINITY_SHARE = 16, 0.5
Router = Callable[[int], int]  # from a request to its replica
_NEVER = inf, -1


def simulate(
    requests: Requests,
    policy: Policy,
    timer: StepTimer,
    replicas: int = 1,
    routing: Routing = "round-robin",
    seed: int = 0,
) -> list[tuple[Array, Run]]:
    """For each replica that got any, the indices of its requests and its run."""
    ledger, clients = Ledger(requests, policy, replicas), Clients(requests)
    caches = _caches(requests, policy, replicas, is_aware=routing == "cache-aware")
    schedulers = [Scheduler(ledger, policy, timer, cache, replica) for replica, cache in enumerate(caches)]
    served = _run(clients, ledger, schedulers, _router(routing, ledger, caches, seed))
    count_done("simulation")
    lists = clients.sent_s, ledger.admitted_s, ledger.first_s, ledger.end_s, ledger.gpu_hits, ledger.host_hits
    columns, runs = [np.array(each) for each in lists], []
    for scheduler, own in zip(schedulers, served, strict=True):
        if own:
            rows, (steps, free_bytes) = np.sort(own), scheduler.logged()
            run = Run._make((*(column[rows] for column in columns), steps, scheduler.preemptions, free_bytes))
            runs.append((rows, run))
    return runs


class Clients:
    """They send a session's next turn after its answer and, in a closed loop, start a session when one ends."""

    def __init__(self, requests: Requests) -> None:
        count, timed = len(requests.prompts), len(requests.sent_s)
        self.sent_s: list[float] = requests.sent_s.tolist() + [inf] * (count - timed)
        order = np.argsort(arrivals_s := requests.sent_s + requests.delay_s[:timed], kind="stable")
        self.timed = zip(arrivals_s[order].tolist(), order.tolist(), strict=True)
        self.coming: list[tuple[float, int]] = [next(self.timed)]  # a heap, which is topped up from `timed`
        self.is_done = timed == count  # nothing waits for an answer
        if not self.is_done:
            next_turns = np.full(count, -1) if requests.next_turns is None else requests.next_turns
            self.next_turns, self.delay_s = next_turns.tolist(), requests.delay_s.tolist()
            self.pause_s = [0.0] * count if requests.pause_s is None else requests.pause_s.tolist()
            self.unstarted = iter(np.setdiff1d(np.arange(timed, count), next_turns).tolist())

    def answered(self, ended: list[int], now_s: float) -> None:
        for i in ended:
            following = self.next_turns[i] if self.next_turns[i] >= 0 else next(self.unstarted, -1)
            if following >= 0:
                self.sent_s[following] = sent_s = now_s + self.pause_s[following]
                heappush(self.coming, (sent_s + self.delay_s[following], following))
        ended.clear()


def _run(clients: Clients, ledger: Ledger, schedulers: list[Scheduler], route: Router) -> list[list[int]]:
    """Takes arrivals and the ends of runs of steps in the order of their times. Returns each replica's requests."""
    coming, ended, wakes = clients.coming, ledger.ended, [_NEVER]
    served: list[list[int]] = [[] for _ in schedulers]
    while True:
        now_s, replica = wakes[0]
        if coming[0][0] <= now_s:
            now_s, i = heapreplace(coming, next(clients.timed, _NEVER))
            if now_s == inf:
                return served
            scheduler = schedulers[replica := route(i)]
            served[replica].append(i)
            if scheduler.receive(i, now_s):
                heappush(wakes, (scheduler.wake_s, replica))
        elif (scheduler := schedulers[replica]).wake_s != now_s:
            heappop(wakes)  # of a run that was cut short
        else:
            scheduler.finish()
            if ended and not clients.is_done:
                clients.answered(ended, now_s)
                if coming[0][0] <= now_s:
                    continue  # a request that is sent at this very time may join the next step
            if scheduler.plan() < inf:
                heapreplace(wakes, (scheduler.wake_s, replica))
            else:
                heappop(wakes)
            if ended and not clients.is_done:  # a prefilled request of one token ends as it is admitted
                clients.answered(ended, now_s)


def _caches(requests: Requests, policy: Policy, replicas: int, *, is_aware: bool) -> list[PrefixCache | None]:
    """A cache-aware router also chooses the attention rank, so a replica's ranks then act as one cache."""
    tree, ranks = requests.prefixes, policy.degrees.attention_ranks
    if tree is None or policy.caching is None:
        return [None] * replicas
    caches: list[PrefixCache | None] = []
    for replica in range(replicas):
        caches.append(cache := PrefixCache(tree, policy.request, policy.caching, 1 if is_aware else ranks, ranks))
        if warm := tree.warm:
            first = replica * len(warm) // replicas
            own = warm[first : max(first + 1, (replica + 1) * len(warm) // replicas)]
            cache.warm(own if is_aware else warm[first:] + warm[:first], policy.pool_bytes)
    return caches


def _router(routing: Routing, ledger: Ledger, caches: list[PrefixCache | None], seed: int) -> Router:
    loads, replicas = ledger.in_flight, len(caches)
    turns = cycle(range(replicas))

    def least_loaded(_: int) -> int:
        """Equal replicas take turns."""
        return (loads + loads).index(min(loads), next(turns)) % replicas

    if routing == "round-robin" or replicas == 1:
        return lambda _: next(turns)
    if routing == "random":
        homes: list[int] = np.random.default_rng((seed, 2)).integers(replicas, size=len(ledger.prompts)).tolist()
        return homes.__getitem__
    if routing == "cache-aware" and (known := [cache for cache in caches if cache]):
        return CacheAware(ledger, known, least_loaded).route
    return least_loaded


class CacheAware:
    """Routes to the replica with the fewest requests, after a credit for the share of the prompt that it holds."""

    def __init__(self, ledger: Ledger, caches: list[PrefixCache], least_loaded: Router) -> None:
        self.loads, self.prompts = ledger.in_flight, ledger.prompts
        self.least_loaded, self.tree = least_loaded, caches[0].tree
        self.held, self.routed = [(cache.hosts or cache.gpus)[0].held for cache in caches], 0
        # For each node, the requests that looked for it, and the replica of the last. It may still be in a queue there.
        self.asked, self.last_sent = [0] * len(self.tree.ends), [-1] * len(self.tree.ends)

    def route(self, i: int) -> int:
        tree, loads = self.tree, self.loads
        chosen = lightest = self.least_loaded(i)
        node, passed, fewest = tree.stems[i], [], loads[lightest]
        lowest, credit = float(fewest), (AFFINITY_REQUESTS + AFFINITY_SHARE * fewest) / self.prompts[i]
        while fewest - credit * tree.ends[node] < lowest:  # a shorter prefix could still win
            passed.append(node)
            if self.held[lightest].get(node) == tree.ends[node]:
                chosen = lightest
                break
            if self.asked[node] or tree.warm:
                for replica, tokens in self._holders(node):
                    if (cost := loads[replica] - credit * tokens) < lowest:
                        chosen, lowest = replica, cost
            node = tree.parents[node]
        self.routed += 1
        for node in passed:
            self.asked[node] += 1
            self.last_sent[node] = chosen
        return chosen

    def _holders(self, node: int) -> list[tuple[int, int]]:
        """The replicas that hold the node, with their tokens. None, if it is too popular for so few replicas."""
        holders = [(replica, held[node]) for replica, held in enumerate(self.held) if node in held]
        if not holders and self.asked[node]:
            holders = [(self.last_sent[node], self.tree.ends[node])]
        asked = self.asked[node]
        is_hot = asked >= MANY_BRANCHES and asked / self.routed * len(self.held) > len(holders) + 0.5
        return [] if is_hot else holders
