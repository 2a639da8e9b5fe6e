import typer

from tuner.cli import options


def init(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    output: options.OutputFile = None,
) -> None:
    """Write the spec that `run` would use with these arguments, for you to edit."""
    from tuner.cli.output import write_new
    from tuner.export.spec_file import to_yaml
    from tuner.trainers.specs import load_spec

    text = to_yaml(load_spec(spec, options.trainers_command(context), gpus, gbs, seq), gpus)
    if output is None:
        typer.echo(text, nl=False)
        return
    write_new(output, text)
    typer.echo(f"Wrote {output}. Next: tune run {output} --gpus {gpus}", err=True)
