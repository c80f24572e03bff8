package main

import (
	"context"
	"errors"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// checkEdits reports the settings of this machine that kubeadm would not write.
// They block an upgrade, so they are critical if beforeUpgrade is set, and otherwise warnings.
func checkEdits(ctx context.Context, options kubeadm.Options, beforeUpgrade bool) upgrade.Findings {
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	defer cancel()
	findings, err := kubeadm.Node{Options: options}.CheckEdits(ctx)
	if errors.Is(err, kubeadm.ReasonNotControlPlane) {
		return nil
	}
	for i, f := range findings {
		if f.Hint != "" {
			findings[i].Hint = "if these settings come from patches, pass --kubeadm-config; otherwise " + f.Hint
		}
		if f.Severity == upgrade.Critical && !beforeUpgrade {
			findings[i].Severity = upgrade.Warning
		}
	}
	if err != nil {
		unchecked := upgrade.FindingOf(upgrade.Warning, err)
		unchecked.Subject, unchecked.Message = "local edits", "not checked: "+unchecked.Message
		findings = append(findings, unchecked)
	}
	return findings
}
