package eviction

// This file names the node of each step, for events.

// NodeName implements [upgrade.NodeNamer].
func (d Drain) NodeName() string { return d.Node }

// NodeName implements [upgrade.NodeNamer].
func (u Uncordon) NodeName() string { return u.Node }

// NodeName implements [upgrade.NodeNamer].
func (u Unfence) NodeName() string { return u.Node }

// NodeName implements [upgrade.NodeNamer].
func (e EvictStateless) NodeName() string { return e.Target.Node }

// NodeName implements [upgrade.NodeNamer].
func (f Fence) NodeName() string { return f.Target.Node }

// NodeName implements [upgrade.NodeNamer].
func (p PowerOff) NodeName() string { return p.Target.Node }

// NodeName implements [upgrade.NodeNamer].
func (n DeleteNode) NodeName() string { return n.Target.Node }
