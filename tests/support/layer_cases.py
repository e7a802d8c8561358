"""Uses of every function and layer of `nn`, as expressions for `support.expressions`."""

from support.expressions import lines

_ACTIVATIONS = (
    "relu relu6 hardtanh leaky_relu elu celu selu gelu silu mish logsigmoid softplus hardsigmoid "
    "hardswish softsign tanhshrink hardshrink softshrink sigmoid tanh"
)
FUNCTIONS = [f"F.{name}({x})" for name in _ACTIVATIONS.split() for x in ("a * 4", "halves * 6")]
FUNCTIONS += [
    f"F.{name}({operands}, reduction='{reduction}')"
    for name, operands in {
        "mse_loss": "a, b",
        "l1_loss": "a, b",
        "smooth_l1_loss": "a, b, beta=0.7",
        "huber_loss": "a, b, delta=0.7",
        "cross_entropy": "a, labels, pos[0].detach(), ignore_index=0, label_smoothing=0.2",
        "nll_loss": "a, labels, pos[0].detach(), ignore_index=2",
        "binary_cross_entropy": "prob, prob2, pos[0].detach()",
        "binary_cross_entropy_with_logits": "a, prob, pos.detach(), pos_weight=pos[0].detach()",
        "soft_margin_loss": "a, b.detach().sign()",
        "multilabel_soft_margin_loss": "a, prob, pos[0]",
        "multi_margin_loss": "a, labels, 2, 0.5, pos[0].detach()",
        "margin_ranking_loss": "a, b, c.sign(), 0.3",
        "hinge_embedding_loss": "a, b.sign()",
        "cosine_embedding_loss": "a, b, signs, -0.5",
        "triplet_margin_loss": "a, b, c, swap=True",
        "poisson_nll_loss": "a, pos, full=True",
        "gaussian_nll_loss": "a, b, pos, full=True",
    }.items()
    for reduction in ("mean", "sum", "none")
]
FUNCTIONS += [
    f"F.interpolate({x}, {size}, mode='{mode}'{more})"
    for x, modes, sizes in (
        ("line", "nearest nearest-exact area linear", ("5", "scale_factor=1.7")),
        ("image", "nearest nearest-exact area bilinear bicubic", ("(10, 4)", "scale_factor=2")),
        ("volume", "nearest area trilinear", ("scale_factor=(0.6, 1.5, 1)",)),
    )
    for mode in modes.split()
    for size in sizes
    for more in ("", ", align_corners=True")[: 1 if mode[:4] in ("near", "area") else 2]
]
FUNCTIONS += [
    f"F.grid_sample({operands}, '{mode}', '{padding}', {corners})"
    for operands, modes in (
        ("image, grid", "bilinear nearest bicubic"),
        ("volume, grid3", "bilinear"),
    )
    for mode in modes.split()
    for padding in ("zeros", "border", "reflection")
    for corners in (False, True)
]
FUNCTIONS += [
    f"F.pad({operands}, '{mode}')"
    for operands in ("line, (2, 3)", "image, (1, 2, 3, 0)", "volume, (1, 1, 0, 2, 3, 1)")
    for mode in ("constant", "reflect", "replicate", "circular")
]
FUNCTIONS += lines("""
F.relu(a * 1, inplace=True); F.elu(a, 0.5); F.celu(a, 2.0); F.leaky_relu(a, 0.3)
F.hardtanh(a, -0.2, 0.6); F.gelu(a * 3, approximate="tanh"); F.softplus(a * 3, 2, 4)
F.threshold(a, 0.1, 7); F.glu(a); F.glu(cube, 0); F.prelu(image, v); F.prelu(v, s[None])
F.softmax(a, 1); F.log_softmax(a, dim=0); F.softmin(a, -1); F.linear(a, m.T)
F.linear(cube, square, v); F.linear(v, a, v3); F.bilinear(a, b[:, :3], k1, v6)
F.embedding(index, m); F.embedding(index.int(), m, padding_idx=-2); F.one_hot(index, 5)
F.embedding_bag(index, m); F.embedding_bag(index, m, mode="sum", per_sample_weights=a)
[F.embedding_bag(index.ravel(), m, T.tensor([0, 4, 4, 9]), mode=x) for x in ("sum", "mean")]
F.embedding_bag(labels, m, T.tensor([0, 2, 3]), mode="max", include_last_offset=True)
F.ctc_loss(memory.log_softmax(2), index + 1, (6, 5, 6), (3, 4, 0), reduction="none")
F.ctc_loss(memory.log_softmax(2), index[0], T.tensor([6, 2, 4]), T.tensor([1, 1, 2]), 3)
F.ctc_loss(seq.log_softmax(2), index + 1, [2, 5, 5], [3, 2, 1], 0, "sum", True)
F.ctc_loss(seq[:, 0].log_softmax(1), labels[::2], T.tensor(5), T.tensor(2), reduction="none")
F.normalize(a); F.normalize(cube, 1, -1); F.normalize(ties).detach(); F.cosine_similarity(a, b)
F.cosine_similarity(cube, v, -1); F.pairwise_distance(a, b)
F.pairwise_distance(a, v, 1, keepdim=True); F.cross_entropy(a, labels)
F.cross_entropy(v, labels[0]); F.cross_entropy(cube, order); F.nll_loss(a, labels)
F.cross_entropy(a, labels - 100 * (labels == 0), label_smoothing=0.1)
F.cross_entropy(a * 300, labels); F.cross_entropy(a, prob)
F.cross_entropy(cube, cube.flip(0).softmax(1), pos[:, 0].detach(), label_smoothing=0.1)
F.cross_entropy(a.masked_fill(~mask, -inf), labels + (labels == 0) * 2)
F.cross_entropy(v, w.softmax(0)); F.binary_cross_entropy(ties.clamp(0, 1), mask.to(ties.dtype))
F.binary_cross_entropy_with_logits(ties * 40, prob); F.kl_div(a, prob, reduction="batchmean")
F.kl_div(a, b, reduction="sum", log_target=True)
F.kl_div(a, (prob * mask).detach(), reduction="none"); F.smooth_l1_loss(a, b, beta=0)
F.poisson_nll_loss(pos, prob, log_input=False); F.gaussian_nll_loss(a, b, pos[:, 0])
F.multi_margin_loss(v, labels[0]); F.conv1d(line, k1, v6, 2, 1)
F.conv1d(line[0], k1, padding="same", dilation=2); F.conv2d(image, k2, v6)
F.conv2d(image, k2[:, :2], None, (2, 1), (1, 2), (1, 2), 2); F.conv2d(image, k2, padding="same")
F.conv2d(image, k2[:4, :1], v, padding="valid", groups=4); F.conv3d(volume, k3, v6, 1, 1)
F.conv2d(image[:0], k2); F.conv_transpose1d(line, k1[:4], v, 2, 1, 1)
F.conv_transpose2d(image, k2[:4], None, (2, 3), 1, (1, 2), 2)
F.conv_transpose2d(image[0], k2[:4], v, 1, 0, 1, 1, 2); F.conv_transpose3d(volume, k3[:4], v, 2)
F.unfold(image, (3, 2), 2, 1, (2, 1)); F.unfold(image[0], 2); F.fold(line, (4, 4), 2)
F.fold(line, 5, 2, 1, 1, 2); F.max_pool1d(line, 2); F.max_pool2d(image, 3, 2, 1)
F.max_pool2d(image, 2, ceil_mode=True); F.max_pool3d(volume, 2)
F.max_pool2d(image[0], (3, 2), 1, 1, 2); F.max_pool2d(image, 3, 2, 1, 1, True, True)
F.max_pool1d(line, 2, 2, 1, 1, True); F.max_pool1d(line, 3, return_indices=True)
F.max_pool2d(ties[None], 2, 1, 1, return_indices=True); F.avg_pool1d(line, 4, 3, 2, True)
F.avg_pool2d(image, 2); F.avg_pool2d(image, 3, 2, 1, True); F.avg_pool3d(volume, 2, 1, 1)
F.avg_pool2d(image, 3, 2, 1, True, False); F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
F.avg_pool2d(image, 2, ceil_mode=True, divisor_override=3); F.adaptive_avg_pool1d(line, 4)
F.adaptive_avg_pool1d(line, 20); F.adaptive_avg_pool2d(image, 1)
F.adaptive_avg_pool2d(image, (None, 3)); F.adaptive_avg_pool2d(image[0], (3, 4))
F.adaptive_avg_pool3d(volume, (3, 2, 2)); F.adaptive_max_pool1d(line, 3)
F.adaptive_max_pool2d(image, (3, 4)); F.adaptive_max_pool2d(image, 1)
F.adaptive_max_pool3d(volume, 2); F.adaptive_max_pool2d(ties[None], (2, 3))
F.pad(a, (1, -1, -1, 2), value=3); F.pad(ints, (1, 1)); F.pad(mask, (0, 1), value=True)
F.pad(line, (-1, 2), "reflect"); F.pad(line, (-2, 1), "replicate")
F.interpolate(image, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True)
F.interpolate(image, (3, 9), mode="bilinear", antialias=True)
F.interpolate(image, (4, 3), mode="bicubic", antialias=True)
F.interpolate(image, scale_factor=0.6, mode="bilinear", antialias=True)
F.interpolate(image, 1, mode="bilinear", align_corners=True)
F.interpolate(image, 3, mode="bilinear", antialias=True, align_corners=True)
F.interpolate(image, scale_factor=1.1); F.interpolate(image, scale_factor=1.1, mode="bilinear")
F.interpolate(line, scale_factor=1.1, mode="linear"); F.interpolate(image, scale_factor=2.1)
F.interpolate(image, scale_factor=(2, 1.1))
F.interpolate(image, scale_factor=1.1, mode="bicubic").detach()
F.affine_grid(theta, (2, 1, 3, 4), False); F.affine_grid(cube, (2, 1, 2, 3, 4), True)
F.pixel_shuffle(image, 2); F.pixel_unshuffle(image[:, :, :6], 3)
F.batch_norm(image, None, None, v, w, True); F.batch_norm(a, v.detach(), pos[0].detach())
F.instance_norm(image); F.instance_norm(line, weight=v, bias=w); F.layer_norm(cube, (4,), v, w)
F.layer_norm(cube, (3, 4), a, b, 0.1); F.layer_norm(cube, [4]); F.group_norm(image, 2, v, w)
F.group_norm(line, 1); F.rms_norm(cube, (4,), v); F.rms_norm(cube, (3, 4), eps=0.1)
F.local_response_norm(image, 3, 0.5); F.local_response_norm(line, 2, 0.5, 0.5, 2)
F.dropout(a, 0.5, False), F.dropout(a, 0), F.dropout(a, 1)
F.dropout1d(line, 1), F.dropout2d(image, 0), F.dropout3d(volume, 1)
F.scaled_dot_product_attention(q, k, u)
F.scaled_dot_product_attention(q, k, u, is_causal=True, scale=0.3)
F.scaled_dot_product_attention(q, k, u, m[:3]); F.scaled_dot_product_attention(q, k, u, m[:3] > 0)
F.scaled_dot_product_attention(a, square, m, mask & mask[:, :1])
F.scaled_dot_product_attention(q[0], k[0], u[0], m[:, None])
F.scaled_dot_product_attention(q, k[:, :2], u[:, :2], enable_gqa=True)
F.scaled_dot_product_attention(q, k[:1], u[:1])
F.scaled_dot_product_attention(q[None], k[None], u[None], m[:, None] > -1)
nn.utils.parameters_to_vector([a, v]); nn.utils.get_total_norm([a.detach(), v.detach()], 3)
nn.utils.rnn.pad_sequence([a, square, v[None]])
nn.utils.rnn.pad_sequence([v, v6], True, -1, "left")
nn.utils.rnn.pack_padded_sequence(seq, [5, 3, 3])
nn.utils.rnn.pack_sequence([a, square, v[None]], False)
nn.utils.rnn.pack_padded_sequence(line, [2, 3], True, False)
nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_sequence([a, square], False), True, 7, 5)
isinstance(nn.utils.rnn.pack_sequence([a]), nn.utils.rnn.PackedSequence)
""")

_PACKED = "nn.utils.rnn.pack_padded_sequence(seq, [2, 5, 3], enforce_sorted=False)"
_CAUSAL = "nn.Transformer.generate_square_subsequent_mask(5, dtype=seq.dtype)"
_TABLE = f"""
a: ReLU(); ReLU6(); SELU(); SiLU(); Mish(); Hardsigmoid(); Hardswish(); Hardtanh(-0.5, 0.3)
a: LeakyReLU(0.2); Threshold(0.1, 2); ELU(0.5); CELU(0.5); PReLU(); PReLU(4, 0.1); GELU()
a: GELU("tanh"); Softplus(2, 1); Sigmoid(); Tanh(); LogSigmoid(); Softsign(); Tanhshrink()
a: Hardshrink(0.3); Softshrink(0.3); GLU(); Softmax(0); LogSoftmax(dim=1); Softmin(1); Identity(3)
a: Linear(4, 300); Linear(4, 2, bias=False); Dropout(0); BatchNorm1d(4)
a: BatchNorm1d(4, momentum=None); LayerNorm(4); LayerNorm(4, bias=False)
a: LayerNorm([3, 4], elementwise_affine=False); RMSNorm(4); Unflatten(1, (2, 2))
a: Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Sequential(nn.BatchNorm1d(5)))
a: RNNCell(4, 6); RNNCell(4, 6, False, "relu"); GRUCell(4, 40); LSTMCell(4, 6)
a, (h[0], cell[0]): LSTMCell(4, 6)
v, v6: GRUCell(4, 6)
a, b: Bilinear(4, 4, 30); CosineSimilarity(); PairwiseDistance(1); MSELoss()
a, b: L1Loss(reduction="sum"); SmoothL1Loss(beta=0.5); HuberLoss(delta=0.5)
a, b: KLDivLoss(reduction="batchmean", log_target=True)
a, prob: BCEWithLogitsLoss(pos_weight=T.arange(4.0)); PoissonNLLLoss(); MultiLabelSoftMarginLoss()
a, b.detach().sign(): SoftMarginLoss(); HingeEmbeddingLoss(0.5)
prob, prob2: BCELoss(); BCELoss(T.arange(4.0), reduction="none")
a, labels: CrossEntropyLoss(); CrossEntropyLoss(T.arange(4.0), label_smoothing=0.1)
a, labels: MultiMarginLoss(); NLLLoss(ignore_index=0)
a, b, pos: GaussianNLLLoss(); TripletMarginLoss(); MarginRankingLoss(0.2)
a, b, signs: CosineEmbeddingLoss()
index: EmbeddingBag(50, 20, mode="max")
seq.log_softmax(2), index + 1, (5, 5, 4), (2, 1, 3): CTCLoss()
index: Embedding(50, 20); Embedding(4, 3, padding_idx=1)
index: Embedding.from_pretrained(T.eye(3), freeze=False)
line: Conv1d(4, 60, 3, 2, 1); Conv1d(4, 2, 4, padding="same", padding_mode="circular")
line: ConvTranspose1d(4, 3, 2); MaxPool1d(2); AvgPool1d(3, 2, 1); AdaptiveAvgPool1d(2)
line: AdaptiveMaxPool1d(2); Dropout1d(0); Flatten(); BatchNorm1d(4, affine=False); InstanceNorm1d(4)
line: ZeroPad1d(1); ConstantPad1d((1, 2), 3); Fold(4, 2); ReflectionPad1d(2); ReplicationPad1d(2)
line: CircularPad1d(2)
image: Conv2d(4, 40, 3); Conv2d(4, 6, (3, 2), (1, 2), (2, 1), 2, 2, False, "reflect")
image: Conv2d(4, 2, 3, padding=1); ConvTranspose2d(4, 40, 3, 2, 1, 1)
image: ConvTranspose2d(4, 6, 2, groups=2, dilation=2); Unfold(2, stride=2)
image: MaxPool2d(3, 2, 1, ceil_mode=True); MaxPool2d(2, return_indices=True); AvgPool2d(2)
image: Dropout2d(0); AdaptiveAvgPool2d((1, 1)); AdaptiveMaxPool2d(3); BatchNorm2d(4)
image: BatchNorm2d(4, 0.1, 0.5); BatchNorm2d(4, track_running_stats=False)
image: InstanceNorm2d(4, affine=True, track_running_stats=True); GroupNorm(2, 4)
image: LocalResponseNorm(3, 0.5); ZeroPad2d((1, 0, 2, 1)); ConstantPad2d(1, 2.0); ReflectionPad2d(2)
image: ReplicationPad2d(1); CircularPad2d(1); Upsample(scale_factor=2, mode="bicubic")
image: UpsamplingNearest2d(scale_factor=2); UpsamplingBilinear2d((9, 9)); PixelShuffle(2)
image[:, :, :6]: PixelUnshuffle(2)
image[0]: InstanceNorm2d(4); Conv2d(4, 2, 1)
image, (16, 13): ConvTranspose2d(4, 2, 3, 2)
volume: Conv3d(4, 2, 2); ConvTranspose3d(4, 2, 2); MaxPool3d(2); AvgPool3d(2); AdaptiveAvgPool3d(2)
volume: Dropout3d(0); AdaptiveMaxPool3d(2); BatchNorm3d(4); InstanceNorm3d(4); ZeroPad3d(1)
volume: ConstantPad3d(1, 2.0); ReflectionPad3d(1); ReplicationPad3d(1); CircularPad3d(1)
seq: RNN(4, 6); RNN(4, 6, 2, "relu", False); GRU(4, 6, batch_first=True); LSTM(4, 30)
seq: LSTM(4, 6, bias=False); TransformerEncoderLayer(4, 2, 8, 0)
seq: TransformerEncoderLayer(4, 2, 8, 0, "gelu", 0.1, True, True, False)
seq, h: RNN(4, 6, 2, bidirectional=True); GRU(4, 6, 2, bidirectional=True)
seq, (h, cell): LSTM(4, 6, 2, bidirectional=True); LSTM(4, 6, 4)
a, (h[:, 0], cell[:, 0]): LSTM(4, 6, 4, batch_first=True)
{_PACKED}, (h, cell): LSTM(4, 6, 2, bidirectional=True)
{_PACKED}: GRU(4, 6, batch_first=True, bidirectional=True)
seq, seq, seq: MultiheadAttention(4, 2); MultiheadAttention(4, 2, bias=False, batch_first=True)
seq, memory, memory, h[0] > 1: MultiheadAttention(4, 2)
seq, memory, memory, h[0] > 1: MultiheadAttention(4, 1, 0, True, True, True)
seq, h, cell, mask.logical_not(), False, m.T > 9: MultiheadAttention(4, 2, kdim=6, vdim=6)
a, square, square, mask[0], True, cube > 9, False: MultiheadAttention(4, 2)
seq, seq, seq, None, False, {_CAUSAL}, True, True: MultiheadAttention(4, 2)
seq, {_CAUSAL}: TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0), 2, nn.LayerNorm(4))
seq, memory: TransformerDecoderLayer(4, 2, 8, 0)
seq, memory: TransformerDecoder(nn.TransformerDecoderLayer(4, 1, 8, 0), 2)
memory, seq, None, {_CAUSAL}, None, h[0] > 1, None, h[0] > 1: Transformer(4, 2, 1, 2, 80, 0)
"""
LAYERS = [
    (f"nn.{layer}", f"layer({arguments})")
    for arguments, layers in (row.rsplit(": ", 1) for row in _TABLE.strip().splitlines())
    for layer in lines(layers)
]
"""How to make a layer, and how to call it."""

_RANDOM = """
nn.init.uniform_(x, -2, 3); nn.init.normal_(x, 1, 2); nn.init.trunc_normal_(x)
nn.init.trunc_normal_(x, std=0.02); nn.init.trunc_normal_(x, 1, 2, 0, 9)
nn.init.xavier_uniform_(x, nn.init.calculate_gain('tanh')); nn.init.xavier_normal_(x)
nn.init.kaiming_uniform_(x, 5 ** 0.5)
nn.init.kaiming_normal_(x, mode='fan_out', nonlinearity='relu'); nn.init.constant_(x, 3)
nn.init.ones_(x); nn.init.zeros_(x + 1); nn.init.eye_(x[:, :, 0]); T.rand(9000); T.randn(9000)
T.rand_like(x); T.randn_like(x); T.randint(-3, 9, (9000,)); T.randint_like(x, 5)
T.randint(2 ** 62, (9000,)) / 2 ** 62; T.randperm(9000).diff(); T.normal(x + 1, 2)
T.normal(1, 2, (9000,)); T.bernoulli(x + 0.3); T.multinomial(T.arange(5.0), 9000, True)
T.multinomial(T.arange(5.0).expand(9000, 5), 1)
T.multinomial(T.arange(5.0).expand(9000, 5), 3)[:, 2]; x.uniform_(-1, 2); x.normal_(1, 3)
x.bernoulli_(0.2); x.exponential_(2); x.random_(3, 7); F.dropout(x + 1, 0.25)
F.gumbel_softmax(T.arange(3.0).expand(9000, 3), 0.5)[:, 0]
F.gumbel_softmax(T.arange(3.0).expand(9000, 3), hard=True).argmax(1)
"""
RANDOM = [f"(lambda x: {text})(T.zeros(100, 30, 3))" for text in lines(_RANDOM)]
"""Random values and initialisers, in numbers large enough to compare distributions."""
