"""What the language-model examples share: their arguments, and a text file as rows of tokens."""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--out", help="a folder for the result")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="rows in a step, on all ranks together")
    parser.add_argument("--seq", type=int, default=64, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--plain", action="store_true", help="train in one process without autopar, to compare")
    return parser


def read_rows(args):
    """The model's tokenizer, and the text as a (rows, seq) tensor."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    if len(tokens) < args.batch * args.seq:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and one batch needs {args.batch * args.seq}.")
    return tokenizer, torch.tensor(tokens[: len(tokens) // args.seq * args.seq]).view(-1, args.seq)


def model_settings(args):
    return {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0} if args.no_dropout else {}


def load(args):
    tokenizer, rows = read_rows(args)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, **model_settings(args))
    return model.train(), tokenizer, rows


def batches(rows, args, device):
    """Every rank draws the same whole batches."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(args.steps):
        yield rows[torch.randperm(len(rows), generator=generator)[: args.batch]].to(device)


def trainer_settings(args):
    return {
        "max_steps": args.steps,
        "per_device_train_batch_size": args.batch // int(os.environ.get("WORLD_SIZE", 1)),
        "learning_rate": args.lr,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
    }


def print_logs(trainer):
    for entry in trainer.state.log_history[:-1] if trainer.is_world_process_zero() else ():
        print(f"step {entry['step']} loss {entry['loss']:.6f} gradient norm {entry['grad_norm']:.6f}")
