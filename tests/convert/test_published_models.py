"""Published models, unpatched, are saved and give their own results."""

from importlib import import_module

import numpy as np
import pytest
import torch

import sensorserve

pytestmark = pytest.mark.full

CARDINALITIES = [3, 5]


def numbers(rows):
    return (torch.randn(rows, 4),)


def numbers_and_categories(rows):
    return *numbers(rows), torch.stack([torch.randint(n, (rows,)) for n in CARDINALITIES], 1)


def one_table(rows):
    return (torch.cat(numbers_and_categories(rows), 1),)


def tabm(**options):
    return import_module("tabm").TabM.make(
        n_num_features=4, cat_cardinalities=CARDINALITIES, d_out=2, k=4, d_block=32, **options
    )


def tabm_with_bins():
    embeddings, x = import_module("rtdl_num_embeddings"), torch.randn(200, 4)
    x[:, 1] = x[:, 1].round().clamp(-1, 1)  # It gets fewer bins than the others.
    bins = embeddings.compute_bins(x, n_bins=8)
    encode = embeddings.PiecewiseLinearEmbeddings(bins, 4, activation=False, version="B")
    return tabm(num_embeddings=encode, arch_type="tabm-mini")


def rtdl(name, **options):
    return getattr(import_module("rtdl_revisiting_models"), name)(d_out=2, **options)


def ft_transformer():
    defaults = import_module("rtdl_revisiting_models").FTTransformer.get_default_kwargs(2)
    return rtdl("FTTransformer", n_cont_features=4, cat_cardinalities=CARDINALITIES, **defaults)


def tabnet(**options):
    """Returns the `network` of a TabNetRegressor or a TabNetClassifier."""
    return import_module("pytorch_tabnet.tab_network").TabNet(
        input_dim=6,
        output_dim=2,
        cat_idxs=[4, 5],
        cat_dims=CARDINALITIES,
        cat_emb_dim=[2, 3],
        group_attention_matrix=torch.eye(6),
        **options,
    )


BLOCKS = {"d_in": 4, "n_blocks": 2, "d_block": 32}
MODELS = {
    "TabM": (tabm, numbers_and_categories),
    "TabM-mini with piecewise-linear embeddings": (tabm_with_bins, numbers_and_categories),
    "MLP": (lambda: rtdl("MLP", **BLOCKS, dropout=0.1), numbers),
    "ResNet": (
        lambda: rtdl("ResNet", **BLOCKS, d_hidden_multiplier=2.0, dropout1=0.1, dropout2=0.0),
        numbers,
    ),
    "FT-Transformer": (ft_transformer, numbers_and_categories),
    "TabNet": (tabnet, one_table),
    "TabNet with entmax": (lambda: tabnet(mask_type="entmax", virtual_batch_size=16), one_table),
}


def predictions_of(module, arguments):
    result = module(*arguments)
    return (result[0] if isinstance(result, tuple) else result).flatten(1)


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_gives_its_own_results(tmp_path, name):
    torch.manual_seed(0)
    make, arguments_of = MODELS[name]
    module = make()
    optimizer = torch.optim.Adam(module.parameters(), 1e-3)
    for _ in range(20):
        arguments = arguments_of(256)
        optimizer.zero_grad()
        (predictions_of(module, arguments) - arguments[0][:, :1]).square().mean().backward()
        optimizer.step()
    sensorserve.save(module, arguments_of(8), name="m", models=tmp_path)
    model = sensorserve.load("m", models=tmp_path)
    for arguments in map(arguments_of, (1, 2, 7, 129, 1000)):
        expected = predictions_of(module.eval(), arguments).detach()
        found = model.predict(torch.cat(arguments, 1).numpy())
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
