"""`SparseTable` against PyTorch, FBGEMM and Paddle's formulas, and against itself at any capacity."""

import threading

import clicks
import devices
import pytest
import torch
from clicks import OPTIMIZERS, assert_same, contents, needs_disk, ragged_batches, step, stored_rows

from burnish import BurnishError, SparseTable

pytestmark = pytest.mark.every_device


def table_of(widths, **options):
    return SparseTable(widths, **{"device": devices.current()} | options)


def seeded(table, weights):
    for slot, weight in enumerate(weights):
        table.assign(torch.arange(len(weight)), weight, slot)
    return table


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_it_equals_a_dense_embedding_bag_under_sgd(pooling, fused):
    torch.manual_seed(0)
    widths = [16, 5, 16, 33]
    bags = [torch.nn.EmbeddingBag(50, width, mode=pooling, include_last_offset=True) for width in widths]
    optimizer = torch.optim.SGD([bag.weight for bag in bags], lr=0.1)
    options = {"sparse_optimizer": "sgd", "sparse_learning_rate": 0.1, "use_fused_kernels": fused}
    table = seeded(table_of(widths, pooling=pooling, **options), [bag.weight for bag in bags])
    for keys, offsets, _ in ragged_batches(5, len(widths)):
        keys = keys % 50
        cuts = [offsets[slot * 40 : slot * 40 + 41] for slot in range(len(widths))]
        expected = torch.cat(
            [bag(keys[cut[0] : cut[-1]], cut - cut[0]) for bag, cut in zip(bags, cuts, strict=True)], 1
        )
        found = table(keys, offsets)
        assert_same(found, expected, 1e-5)
        optimizer.zero_grad()
        (found.tanh().sum() + expected.tanh().sum()).backward()
        optimizer.step()
    assert_same([rows["values"] for rows in contents(table)], [bag.weight.detach() for bag in bags], 1e-5)


def test_rowwise_adagrad_equals_fbgemms():
    peer = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    specs = [(50, width, peer.EmbeddingLocation.HOST, peer.ComputeDevice.CPU) for width in (8, 16)]
    theirs = peer.SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=peer.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.05, eps=1e-8
    )
    torch.manual_seed(0)
    ours = seeded(table_of([8, 16]), [weight.normal_() for weight in theirs.split_embedding_weights()])
    for keys, offsets, _ in ragged_batches(6, 2):
        for table in (ours, theirs):
            table(keys % 50, offsets).tanh().sum().backward()
    assert_same([rows["values"] for rows in contents(ours)], theirs.split_embedding_weights(), 1e-5)


def test_adam_equals_pytorchs_on_a_row_that_is_not_in_every_step():
    weight = torch.nn.Parameter(torch.tensor([[0.3, -0.2, 0.1]]))
    table = seeded(table_of(3, sparse_optimizer="adam", sparse_epsilon=1e-12), [weight])
    optimizer = torch.optim.Adam([weight], lr=0.05, eps=1e-12)
    for _ in range(10):
        optimizer.zero_grad()
        (table(torch.tensor([0])).sin() + weight.sin()).sum().backward()
        optimizer.step()
        step(table, torch.tensor([1]))
    assert_same(table.rows()["values"][:1], weight.detach(), 1e-5)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("sgd", [-0.05, -0.1], [-0.1, -0.2]),
        ("adagrad", [-0.05, -0.1], [-0.086927, -0.173855]),
        ("std_adagrad", [-0.05, -0.1], [-0.05 - 0.05 * (3 / 4) ** 0.5, -0.1 - 0.1 * (3 / 7) ** 0.5]),
        ("adam", [-0.05, -0.05], [-0.1, -0.1]),
        # m = 0.135 + 0.1 g and v = 0.0024975 + 0.001 g^2, at the rate 0.05 sqrt(0.001999) / 0.19.
        ("shared_adam", [-0.05, -0.05], [-0.096753, -0.098898]),
        ("rowwise_adagrad", [-0.031623, -0.063246], [-0.053983, -0.107967]),
    ],
)
def test_each_rule_gives_its_worked_vector(optimizer, first, second, fused):
    """From (0, 0), with the gradient (1, 2) twice. As in Paddle, that is the mean over the key's shows."""
    options = {"sparse_optimizer": optimizer, "gradient_reduction": "mean", "use_fused_kernels": fused}
    table = seeded(table_of(2, **options), [torch.zeros(1, 2)])
    for expected in (first, second):
        table(torch.tensor([0, 0])).backward(torch.tensor([[0.5, 1], [1.5, 3]]))
        assert_same(table.rows()["values"], torch.tensor([expected]), 1e-6)


def trained(optimizer, ahead=True, **options):
    table = table_of(
        [4, 9, 4], first_order=True, sparse_optimizer=optimizer, admission_threshold=1.15, **options
    )
    batches = list(ragged_batches(24, 3))
    if ahead:
        outputs = [
            step(table, keys, None, batch[2])
            for batch, keys in table.prefetch(batches, lambda batch: batch[:2])
        ]
    else:
        outputs = [step(table, *batch) for batch in batches]
    return table, torch.cat(outputs)


@needs_disk
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_capacity_never_changes_a_bit_with_mixed_widths(optimizer, tmp_path):
    plainest, outputs = trained(optimizer, ahead=False, prefetch=False)
    expected = stored_rows(plainest)
    assert len(expected) > 1000 and len(set(map(len, expected))) == 3
    for options in [
        {"host_memory": 0, "pass_steps": 5},
        {"host_memory": 1, "pass_steps": 1},
        {"host_memory": "30kB", "pass_steps": 3},
        {"host_memory": "30kB", "pass_steps": 7, "prefetch": False},
        {"host_memory": "10kB", "ahead": False},
        {"host_memory": "1GB", "pass_steps": 100},
        {"device_memory": "40kB", "pass_steps": 100},
    ]:
        table, found = trained(optimizer, disk_path=tmp_path, **options)
        assert torch.equal(found, outputs), options
        assert stored_rows(table) == expected, options
        figures = table.statistics()
        assert figures["table_rows"] == len(expected)
        if options.get("host_memory", "1GB") != "1GB":
            assert figures["disk_reads"] > 0 and figures["ram_bytes"] <= 30_000


def test_threads_never_change_a_bit():
    batches, found, threads = list(ragged_batches(3, 3, examples=4000)), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            table = table_of([16, 16, 16], pass_steps=2)
            for _, keys in table.prefetch(batches, lambda batch: batch[:2]):
                pooled = table(keys)
                pooled.backward(pooled.detach() - 1)
            found.append(stored_rows(table))
    finally:
        torch.set_num_threads(threads)
    assert found[0] == found[1]


@needs_disk
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_calls_gives_what_it_does_with_no_tiers(seed, tmp_path):
    """Batches are skipped, looked up again and learned late, among evaluations, shrinks and saves."""

    def run(**options):
        random, table = torch.Generator().manual_seed(seed), table_of([3, 6], delete_threshold=0.3, **options)
        seen, waiting, outputs = [], [], []
        for _, keys in table.prefetch(ragged_batches(40, 2, seed), lambda batch: batch[:2]):
            seen.append(keys)
            action, earlier = (int(torch.randint(most, (), generator=random)) for most in (10, len(seen)))
            if action == 0:
                outputs.append(table.eval()(seen[earlier]))
                table.train()
            elif action == 1:
                table.shrink()
            elif action == 2:
                table.load_state_dict(table.state_dict())
            elif action == 3:
                waiting.append(table(seen[earlier]))
            elif action == 4 and waiting:
                waiting.pop().sin().sum().backward()
            if action != 5:
                outputs.append(step(table, keys))
        return torch.cat(outputs).tolist(), stored_rows(table)

    assert run(host_memory="5kB", disk_path=tmp_path, pass_steps=6) == run(pass_steps=1, prefetch=False)


def test_a_pass_too_large_is_split_and_a_batch_too_large_is_refused():
    table = table_of(9, pass_steps=8, device_memory=25 * 68)
    for _, keys in table.prefetch(torch.arange(80).view(8, 10), lambda batch: batch):
        assert step(table, keys).ne(0).all()
        assert table.statistics()["device_rows"] == 20
    with pytest.raises(BurnishError, match="take 1768 bytes, and device_memory is 1700"):
        table(torch.arange(26))
    assert len(table.rows()["keys"]) == 80


@needs_disk
def test_hot_and_recent_rows_stay_in_ram(tmp_path):
    table = table_of(8, host_memory="100kB", disk_path=tmp_path)
    step(table, torch.arange(100).repeat(50))
    for first in range(100, 10_000, 50):
        step(table, torch.arange(first, first + 50))
    before = table.statistics()
    assert before["disk_rows"] > 8000 and before["ram_bytes"] <= 100_000
    table.eval()(torch.cat([torch.arange(100), torch.arange(9900, 10_000)]))
    assert table.statistics()["disk_reads"] == before["disk_reads"]
    table(torch.arange(100, 150))
    assert table.statistics()["disk_reads"] == before["disk_reads"] + 50


@needs_disk
def test_many_rows_come_back_from_the_disk_together(tmp_path):
    table, keys, values = (
        table_of(3, host_memory=0, disk_path=tmp_path),
        torch.randperm(20_000),
        torch.randn(20_000, 3),
    )
    table.assign(keys, values)
    assert torch.equal(table(keys), values) and table.statistics()["disk_reads"] == 20_000


@needs_disk
def test_the_last_write_wins_among_spills_large_and_small(tmp_path):
    """A large spill goes to the disk as a file, and a small one through RocksDB's buffer."""

    def run(**options):
        random, table = torch.Generator().manual_seed(0), table_of([3, 5], delete_threshold=0.15, **options)
        for count in (30_000, 100, 25_000, 0, 300, 20_000, 0, 50):
            if count == 0:
                table.shrink()
            else:
                step(table, torch.randint(40_000, (count, 2), generator=random))
        return stored_rows(table)

    expected = run()
    assert 20_000 < len(expected) < 50_000
    assert run(host_memory=0, disk_path=tmp_path) == expected


@needs_disk
def test_the_disk_tier_touches_only_its_own_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tables = [table_of(2, host_memory=0, disk_path=tmp_path, seed=seed) for seed in (1, 2)]
    outputs = [step(table, torch.arange(5)) for table in tables]
    assert not torch.equal(*outputs) and [table.statistics()["disk_rows"] for table in tables] == [5, 5]
    del tables
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_table_past_its_budget_with_no_disk_says_so_and_can_be_saved(tmp_path):
    table = table_of(8, host_memory=100)
    step(table, torch.arange(50))
    with pytest.raises(BurnishError, match=r"host_memory is 100\. Raise it, or give a disk_path"):
        table.statistics()
    table.save(tmp_path / "saved")
    larger = table_of(8)
    larger.load(tmp_path / "saved")
    assert larger.rows()["keys"].tolist() == list(range(50))


def test_evaluation_creates_no_rows_and_counts_nothing():
    table = table_of(4)
    step(table, torch.tensor([1, 2]))
    before = stored_rows(table)
    pooled = table.eval()(torch.tensor([2, 3]))
    assert (
        not pooled.requires_grad
        and pooled[1].eq(0).all()
        and torch.equal(pooled[0], table.rows()["values"][1])
    )
    with torch.no_grad():
        table.train()(torch.tensor([4]))
    assert not table.requires_grad_(False)(torch.tensor([5])).requires_grad
    assert stored_rows(table) == before


def test_a_row_is_admitted_at_its_score_and_only_its_first_order_weight_learns_before():
    table = table_of(4, first_order=True, admission_threshold=10, sparse_optimizer="sgd")
    keys, clicked = torch.tensor([7] * 9 + [8] * 50), torch.tensor([1] * 9 + [0] * 50)
    table(keys, clicks=clicked).sum().backward()
    rows = table.rows()
    assert rows["shows"].tolist() == [9, 50] and rows["clicks"].tolist() == [9, 0]
    assert_same(rows["values"], torch.tensor([[-0.45, 0, 0, 0, 0], [-2.5, 0, 0, 0, 0]]), 1e-6)
    table(keys[8:-1], clicks=clicked[8:-1]).sum().backward()
    rows = table.rows()
    assert rows["admitted"].tolist() == [True, False] and rows["values"][1, 1:].eq(0).all()
    # The admitting step only starts the vector, as it would have started in any table.
    assert torch.equal(rows["values"][0, 1:], table_of(4)(torch.tensor([7]))[0])


@pytest.mark.parametrize("on_disk", [False, pytest.param(True, marks=needs_disk)])
def test_a_shrink_decays_counts_and_deletes_the_cold_and_the_unseen(on_disk, tmp_path):
    tiers = {"host_memory": 0, "disk_path": tmp_path} if on_disk else {}
    table = table_of(2, delete_after_unseen_days=2, **tiers)
    step(table, torch.tensor([1] * 8 + [2] * 9 + [3] * 100 + [4]), clicks=torch.tensor([0] * 117 + [1]))
    assert table.shrink() == 1
    rows = table.rows()
    assert rows["keys"].tolist() == [2, 3, 4]
    assert_same(
        [rows["shows"], rows["clicks"]], [torch.tensor([8.82, 98, 0.98]), torch.tensor([0, 0, 0.98])], 1e-6
    )
    assert [table.shrink(), table.shrink()] == [0, 0]
    step(table, torch.tensor([4]))
    assert table.shrink() == 2 and table.rows()["keys"].tolist() == [4]
    assert torch.equal(table(torch.tensor([3])), table_of(2)(torch.tensor([3])))


def test_two_lookups_in_one_backward_pass_both_count():
    table = seeded(
        table_of(1, sparse_optimizer="sgd", sparse_learning_rate=1), [torch.tensor([[2.0], [3], [5]])]
    )
    (table(torch.tensor([0, 1])) * table(torch.tensor([1, 2]))).sum().backward()
    assert table.rows()["values"].flatten().tolist() == [2 - 3, 3 - 2 - 5, 5 - 3]


def test_keys_take_all_64_bits_and_slots_keep_theirs_apart():
    table = table_of([4, 4])
    keys = torch.tensor([0, 2**32, 2**63, 2**64 - 1], dtype=torch.uint64)
    pooled = step(table, torch.stack([keys, keys], 1))
    assert len(pooled.view(8, 4).unique(dim=0)) == 8
    assert table.rows(1)["keys"].tolist() == [-(2**63), -1, 0, 2**32]


def test_every_shape_of_keys_gives_the_same_bags():
    keys = clicks.skewed((5, 2, 3), torch.Generator().manual_seed(0))
    expected = table_of([4, 2])(keys.transpose(0, 1).flatten(), torch.arange(11, dtype=torch.int32) * 3)
    assert torch.equal(table_of([4, 2])(keys), expected)
    assert torch.equal(table_of(4)(keys[:, 0]), expected[:, :4])
    assert_same(sum(table_of([4, 2])(keys[..., place]) for place in range(3)), expected, 1e-7)
    assert step(table_of([4, 2]), keys[:0]).shape == (0, 6)


def test_a_large_batch_reads_what_its_parts_do():
    """An output of 8 MiB is written past the caches."""
    table, keys = table_of([16, 32, 16, 32, 32]), clicks.skewed((16384, 5), torch.Generator().manual_seed(0))
    assert torch.equal(table(keys), torch.cat([table(part) for part in keys.split(5000)]))


def test_threads_may_share_a_table():
    table = table_of(2)

    def work():
        for _ in range(50):
            step(table, torch.arange(20))

    workers = [threading.Thread(target=work) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for worker in workers:
            act(worker)
    assert table.rows()["shows"].tolist() == [150] * 20


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: table_of([4, 4])(torch.zeros(3, 2)), "whole numbers, but are torch.float32"),
        (lambda: table_of([4, 4])([[1, 2]]), "whole numbers, but are <class 'list'>"),
        (lambda: table_of([4, 4])(torch.arange(6).view(2, 3)), r"\[examples, 2\].*but are \[2, 3\]"),
        (
            lambda: table_of(4)(torch.arange(6), torch.tensor([0, 2, 4])),
            "rise from 0 to the number of keys, 6",
        ),
        (lambda: table_of(4)(torch.arange(6), torch.tensor([0, 7, 6])), "rise from 0"),
        (lambda: table_of([4, 4])(torch.arange(6), torch.tensor([0, 2, 4, 6])), r"slots \* examples \+ 1"),
        (lambda: table_of(4)(torch.arange(6), clicks=torch.ones(2)), "6 examples, but 2 clicks"),
        (lambda: table_of(4).assign(torch.tensor([1, 1]), torch.ones(2, 4)), "given twice"),
        (lambda: table_of(4).assign(torch.tensor([1]), torch.ones(1, 3)), r"\[keys, 4\] values"),
        (lambda: table_of(4).rows(1), "no slot 1"),
        (lambda: table_of([]), "number of slots"),
        (lambda: table_of([4, 0]), "width must be between 1"),
        (lambda: table_of(4, sparse_optimizer="lion"), "one of: sgd, adagrad"),
        (lambda: table_of(4, host_memory="lots"), "host_memory must be a number of bytes"),
        (lambda: table_of(4, host_memroy=5), "nearest is host_memory"),
        (lambda: table_of(4, pass_steps=0), "pass_steps must be at least 1"),
        (
            lambda: table_of(4)(next(table_of(4).prefetch([torch.arange(2)], lambda keys: keys))[1]),
            "another table",
        ),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(BurnishError, match=message):
        attempt()
