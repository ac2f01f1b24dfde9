import pytest

from unihead_models import create_model
from unihead_models.training.machine import Machine
from unihead_models.training.recipe import make_recipe

COCO = 118_287


def test_on_coco_it_is_uniheads_recipe():
    recipe = make_recipe("gfl_unihead_r50", COCO)
    assert (recipe.epochs, recipe.batch_size, recipe.image_size) == (12, 16, (800, 1333))
    assert (recipe.learning_rate, recipe.weight_decay, recipe.rate_factors) == (1e-4, 0.2, {})
    assert (recipe.scaling, recipe.gradient_clip, recipe.betas) == ("fixed", None, (0.9, 0.999))
    assert (recipe.augment, recipe.average, recipe.short_run) == ("paper", False, False)
    epoch = recipe.steps_per_epoch
    steps = [0, 250, 500, 8 * epoch - 1, 8 * epoch, 11 * epoch - 1, 11 * epoch]
    assert list(map(recipe.schedule, steps)) == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize(("epochs", "drops"), [(24, (16, 22)), (36, (27, 33))])
def test_the_long_schedules(epochs, drops):
    recipe = make_recipe("gflv2_unihead_swin_t", COCO, epochs=epochs)
    assert (recipe.drop_after_epochs, recipe.scaling, recipe.weight_decay) == (
        drops,
        "multiscale",
        0.05,
    )


@pytest.mark.parametrize("model", ["freeanchor_unihead_r50", "reppoints_r50"])
def test_two_families_clip_at_35(model):
    assert make_recipe(model, COCO).gradient_clip == 35


def test_on_coco_it_is_tssts_recipe():
    recipe = make_recipe("tsst_r50", COCO)
    assert (recipe.epochs, recipe.batch_size, recipe.drop_after_epochs) == (50, 8, (40,))
    assert (recipe.learning_rate, recipe.weight_decay, recipe.gradient_clip) == (2e-4, 1e-4, 0.1)
    assert (recipe.schedule(0), recipe.scaling) == (1, "crop")
    assert recipe.rate_factors == {"backbone.": 0.1, "sampling_offsets": 0.1}


@pytest.mark.parametrize("model", ["atss_unihead_r18", "tsst_r18"])
@pytest.mark.parametrize(("images", "epochs"), [(1, 1), (5, 2), (205, 6), (1000, None)])
def test_a_short_run_reaches_its_full_rate_and_wastes_no_step(model, images, epochs):
    recipe = make_recipe(model, images, epochs=epochs)
    rates = [recipe.schedule(step) for step in range(recipe.epochs * recipe.steps_per_epoch)]
    assert rates.index(1) <= len(rates) / 10
    assert min(rates) > 0
    assert rates[-1] < 0.02 or len(rates) < 100


def test_small_data_sets_get_smaller_batches_and_more_epochs():
    recipe = make_recipe("gfl_r18", 205)
    assert (recipe.batch_size, recipe.epochs) == (4, 20)
    assert make_recipe("gfl_r18", COCO, batch_size=4).learning_rate == pytest.approx(5e-5)
    assert make_recipe("gfl_r18", 205, batch_size=3, batch_multiple=2).batch_size == 4


def test_small_data_sets_get_more_augmentation_unless_the_papers_is_asked_for():
    own, paper = (make_recipe("tsst_r18", 205, augment=name) for name in (None, "paper"))
    assert (own.augment, own.scaling, own.average) == ("standard", "fixed", True)
    assert (paper.augment, paper.scaling, paper.average) == ("paper", "crop", False)


def test_parameter_groups():
    model = create_model("atss_unihead_r18", 2, num_dat=1, num_cit=0)
    optimizer = make_recipe(model.name, 205, learning_rate=1).optimizer(model, fused=False)
    group_of = {
        p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]
    }
    assert set(group_of) == {p for p in model.parameters() if p.requires_grad}
    assert optimizer.param_groups[0]["lr"] == 1
    block = model.backbone.body.layer2[0]
    assert (group_of[block.conv1.weight], group_of[block.bn1.weight]) == ((0.5, 0.2), (0.5, 0))
    offsets = [p for name, p in model.named_parameters() if "offset" in name]
    assert [group_of[p][0] for p in offsets] == [0.1, 0.1]


def test_swins_position_tables_do_not_decay():
    model = create_model("gfl_swin_t", 2)
    optimizer = make_recipe(model.name, COCO).optimizer(model, fused=False)
    exempt = {p for g in optimizer.param_groups if not g["weight_decay"] for p in g["params"]}
    tables = {p for p in model.backbone.parameters() if p.shape[0] == 13 * 13}
    assert len(tables) == 12
    assert tables <= exempt


SRUN = {"NTASKS": "4", "NNODES": "2", "NTASKS_PER_NODE": "2", "PROCID": "1", "STEP_ID": "0"}


@pytest.mark.parametrize(
    ("environment", "nodes", "per_node", "passes"),
    [
        ({}, 1, 1, 8),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, 2, 4, 1),
        ({f"SLURM_{key}": value for key, value in SRUN.items()}, 2, 2, 2),
    ],
)
def test_launchers_set_the_processes(monkeypatch, environment, nodes, per_node, passes):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    machine = Machine.detect("cpu", None, "auto", None, compile=False)
    assert (machine.nodes, machine.processes_per_node) == (nodes, per_node)
    assert machine.passes(16, (800, 1333)) == passes
