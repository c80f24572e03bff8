package main

import (
	"context"
	"strings"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/inventory"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

var (
	completeFlag = pflag.Bool("complete", false, "rotate: drop the old credential")
	revertFlag   = pflag.Bool("revert", false, "rotate: return to the old credential")
)

func init() {
	commands["rotate"] = command{
		operand:    "ca|etcd-ca|front-proxy-ca|service-account-key|encryption-key",
		summary:    "start a rotation, or end it with --complete or --revert; separate several names with commas",
		buildSteps: buildRotationSteps,
	}
}

func buildRotationSteps(_ context.Context, operand string, _ *inventory.Target, rolling kubeadm.Rolling) ([]upgrade.Step, error) {
	rotation := rotate.Rotation{Rolling: rolling, Phase: rotate.Start}
	switch {
	case *completeFlag && *revertFlag:
		return nil, cli.Usagef("--complete and --revert exclude each other")
	case *completeFlag:
		rotation.Phase = rotate.Complete
	case *revertFlag:
		rotation.Phase = rotate.Revert
	}
	for name := range strings.SplitSeq(operand, ",") {
		rotation.Credentials = append(rotation.Credentials, rotate.Credential(strings.TrimSpace(name)))
	}
	if err := rotation.Validate(); err != nil {
		return nil, cli.Usagef("%w", err)
	}
	return rotation.Steps(), nil
}
