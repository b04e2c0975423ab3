"""Unedited programs under `reproducible`, from raw input to output. Pretrained models are downloaded.

Each runs as a batch on one thread, and then its last row alone on three. `make test-same-bits` imitates
an older processor too. Inputs are made in the block, since NumPy's functions differ between processors.
"""

import math

import pytest
import torch
from support import assert_same_bits, torch_threads
from torch import nn

from roundonce.torch import fingerprint, reproducible

pytestmark = pytest.mark.slow

RECORDED = {
    "whisper": "f99f379bc48be3b94c97f2e8b33208efead88bacc8937338c3db5d82756aff75",
    "microsoft/resnet-50": "1e3ffc2ed5aba9d63e63c9cad1907829000630d22eddd8d9e596c5026c52354a",
    "facebook/dinov2-small": "4d2b83728c4e282014a0da6f3eb8bbe91c70738e476b79a73b2cb83a92f965e6",
    "torchvision": "6a42359bd1f010b4deff356e493f27b7b3564cbea4e6fb0cc985796d37d11505",
    "DDPMScheduler": "ce8dac4c7b15a886951e5acce28c34b22f7733bb9a4499a2d18263aae206d1e0",
    "EulerDiscreteScheduler": "6775b5c616da89bb22ca9e8e68bde6142d2baa8e7816b00a5c55b8af51d6c764",
    "DPMSolverMultistepScheduler": "69bb6c58b2e7a9a4b5f18cc38a009da8a1b742f4cefc2f90db53ea1437a18539",
    "experts": "c3244073f68142f434c7bf9b5b4e9e350aaa14cb2fa63f18b8948e3252613517",
    "lstm": "942c7ba24b3d230daf366c5264a979f82a39432123b9a5b05f023a0e9b8ca66c",
}


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    with torch_threads(1), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def in_any_batch(run, rows):
    """Return the batch's results, each of which has a row for each of `rows`."""
    with torch.no_grad():
        together = run(rows)
        with torch_threads(3):
            alone = run(rows[-1:])
    for found, wanted in zip(alone, together, strict=True):
        assert_same_bits(found, wanted[-1:])
    return together


def vowel(seconds, pitch):
    time = torch.arange(int(seconds * 16000)) / 16000
    tone = sum(torch.sin(2 * math.pi * pitch * n * time * (1 + time / 9)) / n for n in range(1, 9))
    return (tone / 4 + torch.randn(len(time)) / 100).numpy()


def test_whisper_from_a_waveform():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    def transcribe(sounds):
        features = processor(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**features, language="en", **options)
        return features.input_features, result.sequences, torch.stack(result.logits, 1)

    with reproducible():
        processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
        model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        results = in_any_batch(transcribe, [vowel(2, 110), vowel(1.3, 200)])
    assert fingerprint(results) == RECORDED["whisper"]


def picture(height, width):
    from PIL import Image

    y, x = torch.arange(height)[:, None, None], torch.arange(width)[:, None]
    rings = ((x - 150) ** 2 + (y - 100) ** 2) // torch.tensor([40, 90, 300]) % 224
    return Image.fromarray((rings + torch.randint(32, rings.shape)).to(torch.uint8).numpy())


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_a_vision_model_from_an_image_of_another_size(name):
    from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification

    def look(images):
        pixels = processor(images, return_tensors="pt").pixel_values
        return pixels, model(pixels)[0]

    with reproducible():
        processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        model = (AutoModel if "dino" in name else AutoModelForImageClassification).from_pretrained(name)
        results = in_any_batch(look, [picture(180, 211), picture(375, 500)])
    assert fingerprint(results) == RECORDED[name]


def test_torchvision_as_an_image_processor_and_in_augmentation():
    """It is not in requirements-dev.txt, since PyPI's does not load beside a CPU build of PyTorch."""
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from transformers import AutoImageProcessor

    changes = [v2.RandomResizedCrop(32), v2.ColorJitter(0.3, 0.3, 0.3, 0.1), v2.RandomRotation(20)]
    augment = v2.Compose([v2.ToImage(), *changes, v2.GaussianBlur(3), v2.ToDtype(torch.float32, scale=True)])
    with reproducible():
        images = [picture(180, 211), picture(375, 500)]
        processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50", backend="torchvision")
        pixels = in_any_batch(lambda rows: [processor(rows, return_tensors="pt").pixel_values], images)
        augmented = augment(images[0]).as_subclass(torch.Tensor)
    assert fingerprint(pixels, augmented) == RECORDED["torchvision"]


@pytest.mark.filterwarnings("ignore:__array_:DeprecationWarning")  # schedulers hand tensors to NumPy
@pytest.mark.parametrize("name", [name for name in RECORDED if name.endswith("Scheduler")])
def test_a_diffusion_pipeline(name):
    import diffusers

    def draw(seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        images = pipeline(len(seeds), generator=generators, num_inference_steps=4, output_type="np").images
        return [torch.from_numpy(images)]

    with reproducible():
        unet = diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
        )
        scheduler = getattr(diffusers, name)(beta_schedule="scaled_linear", beta_end=0.002)
        pipeline = diffusers.DDPMPipeline(unet.eval(), scheduler)
        (images,) = in_any_batch(draw, [1, 2])
    assert ((images > 0) & (images < 1)).float().mean() > 0.3  # clipping has left something to compare
    assert fingerprint(images) == RECORDED[name]


def experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_jitter_noise": 0.01}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=16, num_hidden_layers=2, **sizes, **routing))
    return model, lambda ids: model(ids, labels=ids).loss, lambda ids: [model(ids).logits]


def lstm():
    recurrent = nn.LSTM(8, 16, num_layers=2, batch_first=True, dropout=0.1)
    model = nn.ModuleList([nn.Embedding(16, 8), recurrent, nn.Linear(16, 16)])

    def predict(ids):
        return [model[2](recurrent(model[0](ids))[0])]

    return model, lambda ids: nn.functional.cross_entropy(predict(ids[:, :-1])[0].mT, ids[:, 1:]), predict


@pytest.mark.parametrize("build", [experts, lstm])
def test_training(build):
    def train():
        torch.manual_seed(0)
        model, loss_of, predict = build()
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.03), []
        for _ in range(10):
            ids = (torch.randint(16, (6, 1)) + torch.arange(9)) % 16
            losses.append(loss_of(ids))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < 0.9 * losses[0]
        model.eval()
        return fingerprint(model, optimizer, in_any_batch(predict, ids))

    with reproducible():
        first = train()
        with torch_threads(2):
            assert train() == first
    assert first == RECORDED[build.__name__]
