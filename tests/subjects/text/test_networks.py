"""Networks with a tokenizer, against the same networks called by hand on one text at a time."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bench
from tests.inner import explained

ALL = ["bert", "distilbert", "gpt2", "gpt2-classifier"]


@torch.no_grad()
def margin(model, ids, target, **more):
    logits = model(torch.tensor([ids]), **more).logits[0]
    if logits.ndim == 2:
        return float(logits[-1, target] - logits[-1].mean())
    return float(logits[target] - logits[1 - target])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ALL)
def test_the_default_adds_up_to_the_models_own_margin(tiny, texts, name, attention):
    model, tokenizer = tiny(name, attn_implementation=attention)
    explainer = bench.Explainer(model, tokenizer=tokenizer)
    explanation, targets = explainer(texts), explained(explainer, texts).case.targets
    assert explanation.method == "deeplift-complete"
    filler = tokenizer.mask_token_id or tokenizer("...").input_ids[-1]
    for text, one, target in zip(texts, explanation, targets, strict=True):
        ids = tokenizer(text).input_ids
        masked = [
            i if i in (tokenizer.cls_token_id, tokenizer.sep_token_id) else filler for i in ids
        ]
        output, base = margin(model, ids, target), margin(model, masked, target)
        assert output > 0
        assert (one.output, one.base_value) == pytest.approx((output, base), abs=1e-4)
        assert one.values.sum() == pytest.approx(output - base, abs=1e-3)


@pytest.mark.parametrize("method", ["deeplift-complete", "ig[steps=4]", "perturbation"])
@pytest.mark.parametrize("name", ALL)
def test_a_text_is_explained_alike_alone_and_in_a_padded_batch(tiny, texts, name, method):
    model, tokenizer = tiny(name)
    explainer = bench.Explainer(model, method=method, tokenizer=tokenizer)
    together = explainer(texts)
    for row, text in enumerate(texts):
        alone = explainer(text)[0].values
        assert np.abs(alone).max() > 1e-3
        np.testing.assert_allclose(together[row].values, alone, atol=1e-4)
        assert not together.values[row, len(alone) :].any()


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_words_are_the_same_for_any_tokenizer_and_sum_their_tokens(tiny, texts, name):
    model, tokenizer = tiny(name)
    by_word = bench.Explainer(model, tokenizer=tokenizer)(texts)
    assert by_word.feature_names[1] == [
        "a",
        "dull",
        ",",
        "slow",
        "and",
        "unbelievably",
        "bad",
        "story",
        "!",
    ]
    assert by_word.feature_names[3] == ["I", "don't", "like", "the", "food", "here"]
    by_token = bench.Explainer(model, tokenizer=tokenizer, by="token")(texts)[1]
    assert len(by_token.values) > 10
    assert by_token.values[5:-3].sum() == pytest.approx(by_word[1].values[5], abs=1e-5)


@pytest.mark.parametrize("baseline", ["mask", "delete"])
def test_removing_a_word_of_a_pair_is_rewriting_the_text(tiny, baseline):
    model, tokenizer = tiny("bert")
    options = {"tokenizer": tokenizer, "baseline": baseline, "target": "good"}
    pairs = [("unbelievably good", "bad food"), ("a film", "the slow dull story was bad")]
    one = bench.Explainer(model, method="perturbation", **options)(pairs)[0]
    assert one.feature_names == ["unbelievably", "good", "bad", "food"]

    def value(first, second):
        given = tokenizer(first, second)
        return margin(
            model, given.input_ids, 1, token_type_ids=torch.tensor([given.token_type_ids])
        )

    gap = "[MASK] " * (baseline == "mask")
    without = [value(3 * gap + "good", "bad food"), value("unbelievably good", gap + "food")]
    expected = value(*pairs[0]) - np.array(without)
    np.testing.assert_allclose(one.values[[0, 2]], expected, atol=1e-4)


def test_a_language_model_with_all_deleted_starts_a_new_text(tiny, texts):
    model, tokenizer = tiny("gpt2")
    found = bench.Explainer(model, tokenizer=tokenizer, baseline="delete", target=7)(texts)
    assert found.method == "shapley-gp"
    assert found.base_value == pytest.approx([margin(model, [0], 7)] * 4, abs=1e-4)
    np.testing.assert_allclose(found.values.sum(1), found.output - found.base_value, atol=1e-4)


def test_a_language_models_target_is_the_next_word(tiny):
    model, tokenizer = tiny("gpt2")
    explainer = bench.Explainer(model, tokenizer=tokenizer, output="probability")
    one = explainer("the film was", target="good")[0]
    shares = model(torch.tensor([tokenizer("the film was").input_ids])).logits[0, -1].softmax(0)
    assert one.target == " good"
    assert one.output == pytest.approx(shares[tokenizer(" good").input_ids[0]].item(), rel=1e-4)
    with pytest.raises(bench.UsageError, match=r"'quiz' is \d tokens, .*name the first"):
        explainer("the film was", target="quiz")


def test_a_pass_has_no_idle_padding_and_only_the_last_logits(tiny, texts):
    model, tokenizer = tiny("gpt2")
    seen = []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[1]))
    model.transformer.ln_f.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    problem = explained(bench.Explainer(model, tokenizer=tokenizer), texts).case.scored_problem
    seen.clear()
    short = problem.take(torch.tensor([0, 2]))
    short.outputs(short.inputs)
    assert seen == [4, 1]


class Recurrent(nn.Module):
    """It takes no mask, and puts the positions first."""

    def __init__(self, leaks=False):
        super().__init__()
        self.words, self.steps, self.head = nn.Embedding(40, 8), nn.GRU(8, 8), nn.Linear(8, 3)
        self.leaks = leaks

    def forward(self, ids):
        logits = self.head(self.steps(self.words(ids.T))[0][-1])
        return logits + self.leaks * ids.sum(1, keepdim=True) * torch.arange(3) / 20


@pytest.mark.parametrize(("leaks", "method"), [(False, "deeplift-complete"), (True, "shapley-gp")])
def test_any_module_gives_its_own_answer_on_each_text(pieces, texts, leaks, method):
    torch.manual_seed(0)
    model = Recurrent(leaks)
    found = bench.Explainer(model, tokenizer=pieces, target=2)(texts)
    assert found.method == method
    assert any("no gradients" in note for note in found.notes) == leaks
    logits = torch.cat([model(torch.tensor([pieces(text).input_ids])) for text in texts]).detach()
    np.testing.assert_allclose(found.output, logits[:, 2] - logits.mean(1), atol=1e-5)
    np.testing.assert_allclose(found.values.sum(1), found.output - found.base_value, atol=1e-4)


def test_a_limit_that_the_model_does_not_state_names_the_text(pieces):
    class Short(Recurrent):
        def forward(self, ids):
            return super().forward(ids) + torch.ones(20)[ids.shape[1]]

    with pytest.raises(bench.UsageError, match=r"text 1 .* has 32 tokens, and the model fails"):
        bench.explain(Short(), ["good", "bad " * 30], tokenizer=pieces)


def test_a_pipeline_a_folder_and_a_module_agree_and_stay_as_they_were(tiny, texts, tmp_path):
    from transformers import pipeline

    model, tokenizer = tiny("gpt2-classifier")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = bench.explain(model, texts, tokenizer=tokenizer)
    piped = pipeline("text-classification", model=model, tokenizer=tokenizer)
    pad = model.config.pad_token_id
    for given in (piped, f"hf:{tmp_path}"):
        torch.testing.assert_close(bench.explain(given, texts), expected)
    assert model.config.pad_token_id == pad
    assert not model.transformer.wte._forward_hooks


@pytest.mark.parametrize(
    ("settings", "output", "scale"),
    [
        ({"problem_type": "multi_label_classification"}, None, lambda logits: logits),
        ({"problem_type": "multi_label_classification"}, "probability", torch.sigmoid),
        ({"problem_type": "regression"}, None, lambda logits: logits),
        ({}, "probability", lambda logits: logits.softmax(0)),
    ],
)
def test_the_scale_suits_what_the_model_was_trained_for(tiny, settings, output, scale):
    model, tokenizer = tiny("bert", **settings)
    found = bench.Explainer(model, tokenizer=tokenizer, output=output, target=1)("good food")
    logits = model(torch.tensor([tokenizer("good food").input_ids])).logits[0]
    assert found.output == pytest.approx([scale(logits)[1].item()], abs=1e-5)


@pytest.mark.filterwarnings("ignore:deeplift-complete")
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
@pytest.mark.parametrize("stored", [False, True])
def test_bfloat16_is_near_float32(tiny, texts, name, stored):
    model, tokenizer = tiny(name)
    options = {"tokenizer": tokenizer, "target": 1}
    exact = bench.explain(model, texts, **options)
    if stored:
        rough = bench.explain(model.bfloat16(), texts, **options)
    else:
        rough = bench.explain(model, texts, precision="bfloat16", **options)
    assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.2


@pytest.mark.parametrize("method", ["attention-rollout", "libragrad", "shapley-gp"])
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_other_methods_do_not_notice_trimmed_padding(tiny, texts, name, method):
    model, tokenizer = tiny(name)
    explainer = bench.Explainer(model, method=method, tokenizer=tokenizer, batch=1)
    alone = explainer(texts[0])[0].values
    np.testing.assert_allclose(explainer(texts)[0].values, alone, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rows", "options", "message"),
    [
        ("bert", ["good", "bad " * 40], {}, r"text 1 .*'bad bad.* has 42 tokens, .* at most 32"),
        ("bert", ["good", " "], {}, "text 1 .* is empty"),
        ("bert", ["good", None], {}, "text 1 .* is empty"),
        ("bert", ["good", "\u200b"], {}, "text 1 .* holds nothing that the tokenizer keeps"),
        ("bert", ["good", ("a", "b")], {}, "a list of texts, or a list of pairs"),
        ("bert", ["good", 1.5], {}, "text 1 .* is of type float"),
        ("bert", ["good"], {"target": "great"}, "not one of the model's classes: 'bad', 'good'"),
        ("bert", ["good"], {"baseline": "mean"}, "must be mask or delete"),
        ("bert", ["good"], {"by": "patch"}, "must be word or token"),
        ("bert", ["good"], {"background": ["bad"]}, "background does not apply to texts"),
        ("bert", ["good"], {"tokenizer": None}, "needs its tokenizer"),
        ("bert", ["good"], {"tokenizer": str.split}, "must come from transformers or tokenizers"),
        ("masked", ["good"], {}, "is no causal language model"),
    ],
)
def test_bad_input_gets_one_line(tiny, name, rows, options, message):
    model, tokenizer = tiny(name)
    with pytest.raises(bench.UsageError, match=message) as caught:
        bench.explain(model, rows, **{"tokenizer": tokenizer} | options)
    assert "\n" not in str(caught.value)


def test_a_folder_without_its_tokenizer_is_refused(tiny, tmp_path):
    tiny("bert")[0].save_pretrained(tmp_path)
    with pytest.raises(bench.UsageError, match="has no tokenizer"):
        bench.explain(f"hf:{tmp_path}", ["good"])


def test_a_tokenizers_own_batch_is_explained_as_several_inputs(tiny, texts):
    model, tokenizer = tiny("bert")
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    masked = batch.input_ids.masked_fill(batch.input_ids > 3, tokenizer.mask_token_id)
    masked[batch.input_ids == tokenizer.unk_token_id] = tokenizer.mask_token_id
    options = {"target": "good", "output": "margin"}
    found = bench.explain(model, batch, baseline={"input_ids": masked}, **options)
    expected = bench.explain(model, texts, tokenizer=tokenizer, by="token", **options)
    torch.testing.assert_close(found["input_ids"][:, 1:-1], expected, atol=1e-4, rtol=0)
    assert not found["attention_mask"].any()


@pytest.mark.parametrize("squashed", [False, True])
def test_a_single_logit_is_told_from_a_probability(pieces, squashed):
    class Single(Recurrent):
        def forward(self, ids):
            logit = 0.5 + self.words(ids).mean((1, 2)) / 10
            return logit.sigmoid() if squashed else logit

    model = Single()
    found = bench.Explainer(model, tokenizer=pieces, output="probability")("good")
    own = model(torch.tensor([pieces("good").input_ids]))
    assert found.output == pytest.approx([(own if squashed else own.sigmoid()).item()])


def test_a_wrapper_that_reads_one_position_is_given_only_real_texts(tiny):
    tagger, tokenizer = tiny("masked")

    class Seventh(nn.Module):
        def __init__(self):
            super().__init__()
            self.tagger = tagger

        def forward(self, input_ids, attention_mask=None):
            return self.tagger(input_ids, attention_mask=attention_mask).logits[:, 7, :3]

    text = "the film was dull , slow and bad"
    logits = Seventh()(tokenizer(text, return_tensors="pt").input_ids)[0].detach()
    explainer = bench.Explainer(Seventh(), tokenizer=tokenizer, target=2)
    assert explainer(text).output == pytest.approx([float(logits[2] - logits.mean())], abs=1e-4)
    with pytest.raises(bench.UsageError, match=r"text 1 .* has 3 tokens, and the model fails"):
        explainer([text, "good"])


def test_a_function_around_a_classifier_without_padding_gets_one_text_at_a_time(tiny, texts):
    model, tokenizer = tiny("gpt2-classifier")
    found = bench.Explainer(lambda ids: model(ids).logits, tokenizer=tokenizer, target=1)(texts)
    expected = [margin(model, tokenizer(text).input_ids, 1) for text in texts]
    assert found.output == pytest.approx(expected, abs=1e-4)


def test_roberta_is_told_its_limit_where_the_tokenizer_states_none(tiny):
    model, tokenizer = tiny("roberta", pad_token_id=0)  # 32 positions, of which the first is unused
    explainer = bench.Explainer(model, tokenizer=tokenizer)
    assert explainer("bad " * 29).values.shape == (1, 29)
    with pytest.raises(bench.UsageError, match="has 32 tokens, and the model takes at most 31"):
        explainer("bad " * 30)


@pytest.mark.parametrize(("side", "kept"), [("right", slice(3)), ("left", slice(-3, None))])
@pytest.mark.parametrize("method", ["deeplift-complete", "shapley-gp"])
def test_words_that_a_pipeline_cuts_off_get_zero(tiny, side, kept, method):
    from transformers import pipeline

    model, tokenizer = tiny("bert")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = side
    settings = {"truncation": True, "max_length": 5, "padding": "max_length"}
    piped = pipeline("text-classification", model=model, tokenizer=tokenizer, **settings)
    words = ["the", "film", "was", "slow", "and", "bad"] * 8
    with pytest.warns(UserWarning, match="words that are cut off get 0"):
        found = bench.Explainer(piped, method=method, target=1)([" ".join(words), "good"])
    short = bench.Explainer(model, method=method, tokenizer=tokenizer, target=1)
    expected = np.zeros(len(words))
    expected[kept] = short(" ".join(words[kept]))[0].values
    assert found[0].feature_names == words
    np.testing.assert_allclose(found[0].values, expected, atol=1e-4)


def test_a_generating_pipelines_prefix_is_read_and_stays_fixed(tiny):
    from transformers import pipeline

    model, tokenizer = tiny("gpt2")
    piped = pipeline(
        "text-generation", model, tokenizer=copy.deepcopy(tokenizer), prefix="the film "
    )
    one = bench.Explainer(piped, target=7)("was good")[0]
    assert one.feature_names == ["was", "good"]
    assert one.output == pytest.approx(
        margin(model, tokenizer("the film was good").input_ids, 7), abs=1e-4
    )


@pytest.mark.filterwarnings("ignore:the model's own settings cut")
@pytest.mark.parametrize("activation", [None, nn.Identity(), nn.Tanh()])
@pytest.mark.parametrize("prompt", [None, "the"])
def test_a_cross_encoder_is_explained_as_it_predicts(tiny, tmp_path, activation, prompt):
    from sentence_transformers import CrossEncoder

    for part in tiny("bert", id2label={0: "score"}):
        part.save_pretrained(tmp_path)
    prompts = {"prompts": {"ask": prompt}, "default_prompt_name": "ask"} if prompt else {}
    encoder = CrossEncoder(str(tmp_path), max_length=8, activation_fn=activation, **prompts)
    pairs = [("good", "bad food"), ("a film", "the slow dull story was bad")]
    found = bench.Explainer(encoder)(pairs)
    assert found.method == ("shapley-gp" if prompt else "deeplift-complete")
    assert found.output == pytest.approx(encoder.predict(pairs), abs=1e-5)
    np.testing.assert_allclose(found.values.sum(1), found.output - found.base_value, atol=1e-4)
    if not prompt:
        assert list(found[1].values != 0) == [True] * 5 + [False] * 3


TEMPLATES = {
    "roles": "<end>{% if messages[0].role != 'system' %}system\nthe film<end>{% endif %}"
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}",
    "brackets": "<end>{% for m in messages %}{% if m.role == 'user' %}[I] {{ m.content }} [/I]"
    "{% else %} {{ m.content }}<end>{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("baseline", ["mask", "delete"])
@pytest.mark.parametrize(("template", "reply"), [("roles", "good"), ("brackets", " good")])
def test_of_a_chat_prompt_only_the_users_words_are_features(tiny, template, reply, baseline):
    from tokenizers.processors import TemplateProcessing

    model, tokenizer = tiny("gpt2", n_positions=128)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<end> $A", None, [("<end>", 0)]
    )
    tokenizer.chat_template = TEMPLATES[template]
    turns = [("user", "the food"), ("assistant", "bad"), ("user", "a story!")]
    chat = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    explainer = bench.Explainer(model, tokenizer=tokenizer, target="good", baseline=baseline)
    one, plain = explainer([prompt, "the film was"])
    assert one.feature_names == ["the", "food", "a", "story", "!"]
    assert (one.target, plain.target) == (reply, " good")
    assert one.output == pytest.approx(margin(model, ids, tokenizer(reply).input_ids[1]), abs=1e-4)
    assert one.values.sum() == pytest.approx(one.output - one.base_value, abs=1e-3)


def test_the_users_tokenizer_keeps_its_truncation(tiny):
    model, tokenizer = tiny("bert")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer("good", truncation=True, max_length=4)
    bench.explain(model, ["the film was good"], tokenizer=tokenizer)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 4


def test_a_tokenizer_without_offsets_is_explained_by_token():
    import transformers as hf

    tokenizer = hf.ByT5Tokenizer()
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "initializer_range": 0.4}
    config = hf.DistilBertConfig(vocab_size=len(tokenizer), **sizes)
    model = hf.DistilBertForSequenceClassification(config).eval()
    one = bench.Explainer(model, tokenizer=tokenizer, by="token", target=1)(["ok!", "fine"])[0]
    assert one.feature_names == ["o", "k", "!"]
    assert one.output == pytest.approx(margin(model, tokenizer("ok!").input_ids, 1), abs=1e-4)


@pytest.mark.parametrize(("baseline", "second"), [(None, "words deleted"), ("delete", "[MASK]")])
def test_a_run_also_scores_under_the_other_removal(tiny, texts, tmp_path, baseline, second):
    model, tokenizer = tiny("bert")
    own = {"model": model, "tokenizer": tokenizer, "data": texts, "jobs": 0, "quiet": True}
    metrics = "faithfulness[pairs=400],second_removal[pairs=400]"
    results = bench.run(None, "perturbation", metrics, baseline=baseline, out=tmp_path, **own)
    (note,) = (n for n in results.boards[0].source.prepared[0].notes if "second removal" in n)
    means = results.frame.query("method == 'perturbation'").groupby("metric").value.mean()
    assert second in note and results.failed == 0
    assert abs(means["faithfulness[pairs=400]"] - means["second_removal[pairs=400]"]) > 0.02


def test_by_sentence_with_a_fixed_query(tiny):
    model, tokenizer = tiny("bert")
    query, parts = "the food", ["the film was good!", "a dull story!"]
    options = {"tokenizer": tokenizer, "by": "sentence", "fixed": 0, "baseline": "delete"}
    explainer = bench.Explainer(model, method="perturbation", target=1, **options)
    one = explainer([(query, " ".join(parts))])[0]
    inputs = (tokenizer(query, text, return_tensors="pt") for text in (" ".join(parts), *parts))
    whole, first, second = (model(**given).logits.diff().item() for given in inputs)
    assert one.feature_names == parts
    assert one.values == pytest.approx([whole - second, whole - first], abs=1e-4)
