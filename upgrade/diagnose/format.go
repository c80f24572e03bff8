package diagnose

// preflightStepPrefix is part of a step name, which journals store. It must not change.
const preflightStepPrefix = "preflight for "
