from texeltwin.cli.common import JsonOption, write_json


def devices(json: JsonOption = None) -> None:
    """List the Vulkan devices, or say what is missing and how to get it."""
    from contextlib import closing

    from texeltwin.accelerated import glslang
    from texeltwin.accelerated.device import Device
    from texeltwin.accelerated.instance import Instance

    with closing(Instance()) as instance:
        count = len(instance.adapters())
    found = []
    for number in range(count):
        with closing(Device(number)) as device:
            limits = {name: int(value) for name, value in vars(device.limits).items()}
            found.append(
                {"name": device.adapter.name, "kind": device.adapter.kind, "limits": limits}
            )
            print(f"{number}: {device.adapter.description}" + ", the default" * (number == 0))
            print("   " + ", ".join(f"{name} {value}" for name, value in limits.items()))
    glslang.compile_glsl("#version 450\nvoid main() {}")
    print(f"Shader compiler: glslang in {glslang.library_folder()}")
    write_json(json, {"devices": found, "compiler": str(glslang.library_folder())})
