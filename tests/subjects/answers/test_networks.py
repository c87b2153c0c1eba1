"""Answers of networks, against the model's own call on the text that a user would write."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler
from tokenizers import processors

import bench
from bench.core.seeding import own_generator, stream
from bench.methods.attention import CLOSED, HARM, OPEN
from bench.methods.contextcite import kept_sources
from bench.subjects.answers.attention import Context
from tests.inner import explained

PROMPT = "Context: {context}\n\nQuestion: {question}"


def prompt_ids(tokenizer, row, prompt=PROMPT):
    messages = row.get("messages") or [{"role": "user", "content": prompt.format(**row)}]
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer(messages[0]["content"]).input_ids


def own(model, tokenizer, row, prompt=PROMPT, **more):
    """(tokens,): the log-probabilities of the row's answer, and the model's whole output."""
    ids, apart = prompt_ids(tokenizer, row, prompt), model.config.is_encoder_decoder
    gap = "" if tokenizer.chat_template or apart else " "
    answer = tokenizer(gap + row["answer"], add_special_tokens=False).input_ids
    if apart:
        found = model(torch.tensor([ids]), labels=torch.tensor([answer]), **more)
    else:
        found = model(torch.tensor([ids + answer]), **more)
    logits = found.logits[0] if apart else found.logits[0, len(ids) - 1 : -1]
    return logits.float().log_softmax(1)[range(len(answer)), answer], found


def without(row, sources, kept):
    return row | {"context": " ".join(np.array(sources)[np.array(kept, bool)])}


def worth(model, tokenizer, row, prompt=PROMPT):
    return float(own(model, tokenizer, row, prompt)[0].sum())


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2", "bloom", "lfm2", "t5"])
def test_outputs_and_deletions_are_the_models_own(name, tiny, row, sources):
    model, tokenizer = tiny(name)
    one = bench.Explainer(model, method="perturbation", tokenizer=tokenizer)([row])[0]
    assert (one.target, one.feature_names) == (row["answer"], sources)
    whole = worth(model, tokenizer, row)
    left = [worth(model, tokenizer, without(row, sources, kept)) for kept in 1 - np.eye(4)]
    assert one.output == pytest.approx(whole, abs=1e-4)
    assert one.base_value == pytest.approx(worth(model, tokenizer, row | {"context": ""}), abs=1e-4)
    assert one.values == pytest.approx(whole - np.array(left), abs=1e-4)


def owners_of(tokenizer, row, sources):
    """Each token's source, by the lengths of the prompt's beginnings. -1 is for none."""
    text = PROMPT.format(**row)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    starts_twice = tokenizer.chat_template or tokenizer("").input_ids != [0]
    edges = [text.index(sources[0]), *(text.index(one) + len(one) for one in sources)]
    counts = [len(tokenizer(text[:edge]).input_ids) - bool(starts_twice) for edge in edges]
    owners = torch.full((len(prompt_ids(tokenizer, row)),), -1)
    for source in range(len(sources)):
        owners[counts[source] : counts[source + 1]] = source
    return owners


def by_own_masks(model, tokenizer, row, sources, gates):
    """(sources,): effects by a whole pass of the library's eager attention, gated in its masks.

    Each head's weights are worked out again with a source's gate at 1 and at 0. Their difference is
    multiplied by the gradient in those weights.
    """
    model, owners = copy.deepcopy(model), owners_of(tokenizer, row, sources)
    model.set_attn_implementation("eager")
    last, layers = int((owners >= 0).nonzero().max()), []

    def keys_of(length):
        return torch.cat([owners, torch.full((length - len(owners),), -1)])

    def gate(_, args, kwargs):
        mask = kwargs["attention_mask"]
        keys, is_later = keys_of(mask.shape[3]), torch.arange(mask.shape[2])[:, None] > last
        shifts = torch.where(is_later, gates, 0.3).log()[:, keys]
        applies = (keys >= 0) & (keys[:, None] != keys)
        return args, kwargs | {"attention_mask": mask + applies * shifts}

    for name, layer in model.requires_grad_().named_modules():
        if name.endswith((".self_attn", ".attn", ".self_attention")):
            layer.register_forward_pre_hook(gate, with_kwargs=True)
            layer.register_forward_hook(lambda _, __, output: layers.append(output[1]))
    total, effects = own(model, tokenizer, row)[0].sum(), torch.zeros(len(sources))
    for weights, slopes in zip(layers, torch.autograd.grad(total, layers), strict=True):
        weights, slopes = (one.detach()[0, :, last + 1 :].double() for one in (weights, slopes))
        for source in range(len(sources)):
            for level, sign in (1, 1), (0, -1):
                is_own = keys_of(weights.shape[2]) == source
                changed = weights * torch.where(is_own, level / gates[source], 1)
                effects[source] += sign * (changed / changed.sum(2, keepdim=True) * slopes).sum()
    return effects


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {}),
        ("gemma2", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("bloom", {}),
    ],
)
@pytest.mark.parametrize(("block", "long"), [(11, 0), (1024, 0), (1024, 1)])
def test_gates_equal_the_models_own_masks(
    name, settings, block, long, tiny, row, sources, monkeypatch
):
    """All but GPT-2 and BLOOM group their queries. Mistral and Gemma have sliding windows."""
    monkeypatch.setattr("bench.methods.attention.LONG", long)
    monkeypatch.setattr("bench.subjects.answers.attention._BLOCK", block)
    monkeypatch.setattr("bench.subjects.answers.attention._HELD", block**2)
    model, tokenizer = tiny(name, **settings)
    one = bench.Explainer(model, tokenizer=tokenizer)([row])[0]
    halves = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]]) == 1
    halves = halves[: 2 if long else 4]
    each = (
        by_own_masks(model, tokenizer, row, sources, own)
        for own in torch.where(halves, OPEN, CLOSED)
    )
    effects = sum(each) / len(halves)
    effects -= min(0, np.median([*effects.tolist(), 0]))
    expected = torch.maximum(effects, HARM * effects)
    assert one.method == "attention-gates"
    assert expected.abs().max() > 0.01
    assert one.values == pytest.approx(expected.numpy(), abs=1e-4)


def test_the_first_token_is_no_sources_to_attend_to(tiny, row, sources):
    """GPT-2 has no start token, and would cite whichever source its prompt begins with."""
    model, tokenizer = tiny("gpt2", attn_implementation="eager")
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    prompt = "{context} {question}"
    found = bench.explain(model, [row], "attention", tokenizer=tokenizer, prompt=prompt)[0]
    output = own(model, tokenizer, row, prompt, output_attentions=True)[1]
    mean = torch.cat(output.attentions).mean((0, 1))
    read = mean[len(prompt_ids(tokenizer, row, prompt)) - 1 : -1].mean(0)
    torch.testing.assert_close(found[0], read[1 : len(tokenizer.tokenize(sources[0]))].sum())


def test_a_closed_gate_of_an_encoder_decoder_equals_its_own_mask(tiny, row, sources):
    model, tokenizer = tiny("t5")
    whole = explained(bench.Explainer(model, tokenizer=tokenizer), [row])
    context = Context.of(whole.subject.network, whole.rows[0, 0])
    seen = owners_of(tokenizer, row, sources) != 1
    expected, _ = own(model, tokenizer, row, attention_mask=seen[None].long())
    assert whole.method == "attention-gates"
    assert (expected - own(model, tokenizer, row)[0]).abs().max() > 1e-3
    torch.testing.assert_close(context.gated(torch.tensor([[1.0, 0, 1, 1]]))[0], expected)


@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_attention_is_the_mean_of_the_models_own(name, tiny, row, sources):
    model, tokenizer = tiny(name)
    found = bench.explain(model, [row], "attention", tokenizer=tokenizer)[0]
    model, owners = tiny(name, attn_implementation="eager")[0], owners_of(tokenizer, row, sources)
    output = own(model, tokenizer, row, output_attentions=True)[1]
    mean = torch.cat(output.cross_attentions if name == "t5" else output.attentions).mean((0, 1))
    read = (mean if name == "t5" else mean[len(owners) - 1 : -1, : len(owners)]).mean(0)
    torch.testing.assert_close(found, torch.stack([read[owners == at].sum() for at in range(4)]))


@pytest.mark.parametrize("how", ["weights", "precision"])
def test_bfloat16_stays_near_float32(how, tiny, row, monkeypatch):
    monkeypatch.setattr("bench.core.widening.cpu_has_bfloat16", lambda: True)
    model, tokenizer = tiny()
    exact = bench.Explainer(model.bfloat16().float(), tokenizer=tokenizer)([row])[0]
    options = {"precision": "bfloat16"} if how == "precision" else {}
    model = model if options else model.bfloat16()
    rough = bench.Explainer(model, tokenizer=tokenizer, **options)([row])[0]
    assert rough.method == "attention-gates"
    assert rough.output != exact.output
    assert rough.output == pytest.approx(exact.output, rel=0.01)
    assert rough.values == pytest.approx(exact.values, abs=0.1 * float(np.abs(exact.values).max()))


def test_bfloat16_weights_run_as_float32_on_a_cpu_without_it(tiny, row, monkeypatch):
    monkeypatch.setattr("bench.core.widening.cpu_has_bfloat16", lambda: False)
    model, tokenizer = tiny()
    one = bench.Explainer(model.bfloat16(), tokenizer=tokenizer)([row])[0]
    assert model.dtype == torch.bfloat16
    assert one.output == pytest.approx(worth(model.float(), tokenizer, row), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mamba", "not computed"), ("falcon-h1", "closed gate"), ("lfm2", "closed gate")],
)
def test_a_model_that_cannot_be_gated_is_skipped_and_has_another_default(name, cause, tiny, row):
    model, tokenizer = tiny(name)
    assert bench.Explainer(model, tokenizer=tokenizer)([row]).method == "contextcite"
    with pytest.raises(bench.Skip, match=f"attention-gates: cannot reach .*{cause}"):
        bench.explain(model, [row], "attention-gates", tokenizer=tokenizer)


def test_contextcite_equals_an_independent_fit(tiny, row, sources):
    model, tokenizer = tiny()
    found = bench.explain(model, [row], "contextcite", tokenizer=tokenizer)[0]
    masks = kept_sources(own_generator(stream("contextcite", 0)).initial_seed(), 4, 64)
    assert 0.4 < masks.mean() < 0.6
    tokens = torch.stack([own(model, tokenizer, without(row, sources, kept))[0] for kept in masks])
    logits, length = tokens.double().sum(1).exp().logit().numpy(), tokens.shape[1]
    scaler = StandardScaler().fit(masks)
    fitted = Lasso(alpha=0.01).fit(scaler.transform(masks), logits / length)
    assert np.count_nonzero(fitted.coef_) > 1
    assert found.numpy() == pytest.approx(fitted.coef_ / scaler.scale_ * length, abs=1e-3)


def test_gradient_methods_work_on_the_embeddings_and_sum_by_source(tiny, row, sources):
    model, tokenizer = tiny()
    found = bench.explain(model, [row], "gradient-x-input", tokenizer=tokenizer)[0]
    vectors, owners = [], owners_of(tokenizer, row, sources)
    layer = model.get_input_embeddings()
    with layer.register_forward_hook(lambda _, __, out: vectors.append(out.requires_grad_())):
        (slopes,) = torch.autograd.grad(own(model, tokenizer, row)[0].sum(), vectors)
    each = (slopes * vectors[0]).sum(2)[0, : len(owners)].detach()
    expected = torch.stack([each[owners == at].sum() for at in range(4)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("method", ["shapley-gp", "ig[steps=4]", "partitionshap"])
def test_other_methods_run_on_rows_of_different_sizes(method, tiny, row, sources):
    model, tokenizer = tiny()
    explainer = bench.Explainer(model, method=method, tokenizer=tokenizer)
    short = without(row, sources, [1, 1, 0, 0])
    both = explainer([row, short])
    assert both[1].values == pytest.approx(explainer([short])[0].values, abs=1e-4)
    assert both.values[1].all(where=[True, True, False, False]) and not both.values[1, 2:].any()
    if "shap" in method:
        assert both.values.sum(1) == pytest.approx(both.output - both.base_value, abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_missing_answer_is_generated_greedily(name, tiny, row, monkeypatch):
    monkeypatch.setattr("bench.subjects.answers.network.MOST_NEW_TOKENS", 6)
    model, tokenizer = tiny(name, tie_word_embeddings=False)
    model.generation_config.update(do_sample=True, suppress_tokens=list(range(259)))
    del row["answer"]
    ids = torch.tensor([prompt_ids(tokenizer, row)])
    more = {"output_logits": True, "return_dict_in_generate": True}
    more["attention_mask"] = torch.ones_like(ids)
    made = model.generate(ids, do_sample=False, max_new_tokens=6, **more)
    answer = made.sequences[0, -6:]
    with pytest.warns(UserWarning, match="some had not ended"):
        one = bench.Explainer(model, tokenizer=tokenizer)([row])[0]
    assert one.target == tokenizer.decode(answer).strip()
    expected = torch.cat(made.logits).log_softmax(1)[range(6), answer].sum()
    assert one.output == pytest.approx(float(expected), abs=1e-4)


def test_each_sentence_of_the_answer_is_cited_on_its_own(tiny, row, sources):
    model, tokenizer = tiny()
    row["answer"] = "It is blue. The hall is red!"
    one = bench.Explainer(model, method="perturbation", tokenizer=tokenizer)([row])[0]
    whole, first = own(model, tokenizer, row)[0], len(tokenizer.tokenize("It is blue."))
    left = [own(model, tokenizer, without(row, sources, kept))[0] for kept in 1 - np.eye(4)]
    drops = whole - torch.stack(left)
    parts = {"It is blue.": drops[:, :first].sum(1), "The hall is red!": drops[:, first:].sum(1)}
    for found in (one.citations(2), pickle.loads(pickle.dumps(one)).citations(2)):
        assert list(found.sentence.unique()) == list(parts)
        for sentence, values in parts.items():
            best = [at for at in values.argsort(descending=True)[:2].tolist() if values[at] > 0]
            lines = found[found.sentence == sentence].dropna()
            assert list(lines.position) == best
            assert list(lines.source) == [sources[at] for at in best]
            assert list(lines.attribution) == pytest.approx(values[best].tolist(), abs=1e-4)


def test_the_gates_of_a_sentence_follow_no_later_one_and_no_other_row(tiny, row, sources):
    model, tokenizer = tiny()
    row["answer"] = "It is blue. The hall is red!"
    explainer = bench.Explainer(model, tokenizer=tokenizer)
    before = torch.get_rng_state()
    whole = explained(explainer, [without(row, sources, [0, 1, 1, 0]), row])
    first = explainer([row | {"answer": "It is blue."}]).values[0]
    assert whole.parts(1)[1][0].numpy() == pytest.approx(first, abs=1e-5)
    assert torch.get_rng_state().equal(before)
    again = pickle.loads(pickle.dumps(explainer))([row])
    assert np.array_equal(again.values[0], whole.answer.values[1])


def test_passages_a_prompt_and_paragraphs(tiny, row, sources):
    model, tokenizer = tiny()
    prompt, passages = 'Say {{"a": 1}}. {question}\n{context} ', [" ".join(sources[:2]), "user "]
    options = {"tokenizer": tokenizer, "prompt": prompt.replace("{{", "{").replace("}}", "}")}
    explainer = bench.Explainer(model, method="perturbation", by="paragraph", **options)
    text = row | {"context": "\n\n".join(passages)}
    whole = worth(model, tokenizer, text, prompt)
    left = [worth(model, tokenizer, row | {"context": one}, prompt) for one in passages[::-1]]
    for one in explainer([row | {"context": passages}, text]):
        assert one.values == pytest.approx(whole - np.array(left), abs=1e-4)
    assert bench.explain(model, [row | {"context": passages}], **options).all()


def test_earlier_messages_are_the_context(tiny, row, sources):
    model, tokenizer = tiny()

    def chat(*texts):
        roles = ["system", "user", "assistant", "user", "assistant"]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    texts = [" ".join(sources[:2]), *sources[2:], row["question"]]
    given = {"messages": chat(*texts, row["answer"])}
    one = bench.Explainer(model, method="perturbation", tokenizer=tokenizer)([given])[0]
    whole, less = (
        worth(model, tokenizer, {"messages": chat(*some), "answer": row["answer"]})
        for some in (texts, [texts[0], "", *texts[2:]])
    )
    assert (one.feature_names, one.target) == (sources, row["answer"])
    assert (one.output, one.values[2]) == pytest.approx((whole, whole - less), abs=1e-4)
    one = bench.Explainer(model, tokenizer=tokenizer, fixed="system")([given])[0]
    assert (one.feature_names, one.method) == (sources[2:], "attention-gates")


def test_too_long_a_row_is_refused_and_never_cut(tiny, row):
    model, tokenizer = tiny("gpt2")
    rows = [row, row | {"context": "The door is blue. " * 60}]
    with pytest.raises(bench.UsageError, match=r"row 1 .* has 3\d\d tokens .* at most 256"):
        bench.Explainer(model, tokenizer=tokenizer)(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{question}"}, "must hold {context} once"),
        ({"baseline": "mask"}, "the baseline of answers is delete"),
        ({"target": "blue"}, 'give the row an "answer"'),
        ({"by": "token"}, "by must be one of"),
        ({"fixed": "context"}, "a role of messages"),
        ({"output": "margin"}, "output does not apply to answers"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message, tiny, row):
    model, tokenizer = tiny()
    with pytest.raises(bench.UsageError, match=message):
        bench.Explainer(model, tokenizer=tokenizer, **options)([row])
