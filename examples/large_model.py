"""Adapt a model that is too large for a card, and merge the adapters into it.

    torchrun --nproc-per-node 8 examples/large_model.py book.txt --model meta-llama/Meta-Llama-3-70B --nf4 --out tuned

Each rank reads only its slices. What the cards cannot hold together stays on the host.
"""

import tempfile
from contextlib import nullcontext

import peft
import text
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

import autopar

parser = text.make_parser(__doc__)
parser.add_argument("--nf4", action="store_true", help="keep the frozen weights in 4 bits; needs bitsandbytes")
args = parser.parse_args()
tokenizer, rows = text.read_rows(args)
nf4 = args.nf4 and BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)

with nullcontext() if args.plain else autopar.init_sharded():
    model = AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=nf4 or None, **text.model_settings(args)
    )
set_seed(0)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))

with tempfile.TemporaryDirectory() as scratch:
    settings = text.trainer_settings(args)
    training = TrainingArguments(scratch, bf16=not settings["use_cpu"], **settings)
    trainer = Trainer(model, training, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    if not args.plain:
        autopar.attach(trainer, strategy=args.strategy)
    trainer.train()

text.print_logs(trainer)
if args.out:
    trainer.model.merge_and_unload().save_pretrained(args.out)
