# Use the mapping that lists the checkpoint's model_type.
{}
