"""What every kind and rule builds on: diagnoses, suspicions, and the engine that confirms and reports them."""
