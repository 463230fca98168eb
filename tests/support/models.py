"""Whole networks: compact definitions with random weights, and published models by name."""

import torch
from torch import nn


def conv_bn(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    layers = [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


def classifier(width, classes=1000):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


class Residual(nn.Module):
    def __init__(self, *body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def resnet(depths, expansion):
    layers, inputs = [conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = width * expansion
            if expansion == 1:
                body = [conv_bn(inputs, width, 3, stride), conv_bn(width, width, 3, 1, 1, None)]
            else:
                body = [conv_bn(inputs, width), conv_bn(width, width, 3, stride)]
                body.append(conv_bn(width, outputs, activation=None))
            shortcut = conv_bn(inputs, outputs, 1, stride, 1, None) if inputs != outputs else None
            layers += [Residual(*body, shortcut=shortcut), nn.ReLU(inplace=True)]
            inputs = outputs
    return nn.Sequential(*layers, *classifier(inputs))


class SqueezeExcite(nn.Module):
    def __init__(self, width, narrow, activation, gate):
        super().__init__()
        squeeze, excite = nn.Conv2d(width, narrow, 1), nn.Conv2d(narrow, width, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, activation(), excite, gate())

    def forward(self, x):
        return x * self.gate(x)


def inverted(inputs, width, outputs, kernel, stride, activation, excite=None):
    body = [conv_bn(inputs, width, activation=activation)] if width != inputs else []
    body += [conv_bn(width, width, kernel, stride, width, activation), *filter(None, [excite])]
    body.append(conv_bn(width, outputs, activation=None))
    return Residual(*body) if stride == 1 and inputs == outputs else nn.Sequential(*body)


def inverted_stages(kernels, depths, widths, activation, excite):
    """MobileNetV2 and EfficientNet-B0 differ only in these."""
    layers, inputs = [conv_bn(3, 32, 3, 2, activation=activation)], 32
    for kernel, depth, outputs, stride in zip(kernels, depths, widths, (1, 2, 2, 2, 1, 2, 1)):
        for block in range(depth):
            width = inputs * (1 if outputs == 16 else 6)
            gate = SqueezeExcite(width, inputs // 4, activation, nn.Sigmoid) if excite else None
            step = 1 if block else stride
            layers.append(inverted(inputs, width, outputs, kernel, step, activation, gate))
            inputs = outputs
    layers += [conv_bn(inputs, 1280, activation=activation), nn.Dropout(0.2)]
    return nn.Sequential(*layers, *classifier(1280))


def mobilenet_v2():
    widths = (16, 24, 32, 64, 96, 160, 320)
    return inverted_stages([3] * 7, (1, 2, 3, 4, 3, 3, 1), widths, nn.ReLU6, excite=False)


def efficientnet_b0():
    kernels, widths = (3, 3, 5, 3, 5, 5, 3), (16, 24, 40, 80, 112, 192, 320)
    return inverted_stages(kernels, (1, 2, 2, 3, 3, 4, 1), widths, nn.SiLU, excite=True)


def mobilenet_v3():
    """The large one. Each row is kernel, width, outputs, squeezed width and stride."""
    rows = [
        (3, 16, 16, 0, 1), (3, 64, 24, 0, 2), (3, 72, 24, 0, 1), (5, 72, 40, 24, 2),
        (5, 120, 40, 32, 1), (5, 120, 40, 32, 1), (3, 240, 80, 0, 2), (3, 200, 80, 0, 1),
        (3, 184, 80, 0, 1), (3, 184, 80, 0, 1), (3, 480, 112, 120, 1), (3, 672, 112, 168, 1),
        (5, 672, 160, 168, 2), (5, 960, 160, 240, 1), (5, 960, 160, 240, 1),
    ]  # fmt: skip
    layers, inputs = [conv_bn(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for kernel, width, outputs, narrow, stride in rows:
        gate = SqueezeExcite(width, narrow, nn.ReLU, nn.Hardsigmoid) if narrow else None
        activation = nn.Hardswish if outputs >= 80 else nn.ReLU
        layers.append(inverted(inputs, width, outputs, kernel, stride, activation, gate))
        inputs = outputs
    layers += [conv_bn(inputs, 960, activation=nn.Hardswish), *classifier(960, 1280)]
    return nn.Sequential(*layers, nn.Hardswish(), nn.Dropout(0.2), nn.Linear(1280, 1000))


class UNet(nn.Module):
    """Each level goes up in another way: transposed convolution, bilinear, nearest."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(conv_bn(inputs, outputs, 3), conv_bn(outputs, outputs, 3))

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(
            [
                nn.ConvTranspose2d(widths[-1], widths[-1], 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Upsample(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList(block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class First(nn.Module):
    """A transformers model that takes tensors by position and gives only its main output."""

    def __init__(self, model, *names, **options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.options)[0]


def convnext_tiny():
    import transformers

    # The usual scale of 1e-6 would hide every block behind its shortcut.
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return First(transformers.ConvNextForImageClassification(config), "pixel_values")


def tiny_bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    return First(transformers.BertModel(config), "input_ids", "attention_mask").eval()


def tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4)
    return First(transformers.GPT2LMHeadModel(config), "input_ids", use_cache=False).eval()


RANDOM = {
    "resnet18": lambda: resnet((2, 2, 2, 2), 1),
    "resnet50": lambda: resnet((3, 4, 6, 3), 4),
    "mobilenet_v2": mobilenet_v2,
    "mobilenet_v3": mobilenet_v3,
    "efficientnet_b0": efficientnet_b0,
    "convnext_tiny": convnext_tiny,
    "unet": UNet,
}


def random_model(name):
    """Batch norms get the statistics of a real batch, so that the input reaches the output."""
    torch.manual_seed(0)
    model = RANDOM[name]()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.5, 1.0)
        nn.init.normal_(norm.bias, 0.5, 0.3)
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(4, 3, 96, 96))
    return model.eval()


# By name: the transformers class, the inputs, and any other arguments.
PUBLISHED = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", ["pixel_values"], {}),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", ["pixel_values"], {}),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", ["input_ids", "attention_mask"], {}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", ["input_ids"], {"use_cache": False}),
    "openai/whisper-tiny": ("AutoModel", ["input_features"], {}),
}


def published_model(name):
    import transformers

    kind, names, options = PUBLISHED[name]
    model = getattr(transformers, kind).from_pretrained(name)
    return First(model.encoder if "whisper" in name else model, *names, **options).eval()
