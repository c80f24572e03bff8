package kubeadm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	issuerFlag    = "--service-account-issuer"
	audiencesFlag = "--api-audiences"
)

// tokenFlags determine which service-account tokens an apiserver accepts. It issues tokens with the first issuer and
// all audiences, and accepts those with any issuer and at least one audience.
type tokenFlags struct{ issuers, audiences []string }

func parseTokenFlags(server manifests.Manifest) (flags tokenFlags, err error) {
	document, err := parsePodDocument(server, apiServer)
	if err != nil {
		return flags, err
	}
	_, arguments := document.splitCommand()
	for _, argument := range arguments {
		switch _, value, _ := strings.Cut(fmt.Sprint(argument), "="); {
		case getFlagName(argument) == issuerFlag:
			flags.issuers = append(flags.issuers, value)
		case getFlagName(argument) == audiencesFlag && value != "":
			flags.audiences = append(flags.audiences, strings.Split(value, ",")...)
		}
	}
	if len(flags.audiences) == 0 {
		flags.audiences = flags.issuers
	}
	return flags, nil
}

// checkTokenFlags rejects a change unless the old and the new apiserver accept each other's tokens. Pods keep their
// tokens after the change, and both apiservers serve during the rollout and a rollback.
func checkTokenFlags(current, target manifests.Manifest) error {
	before, err := parseTokenFlags(current)
	if err != nil || len(before.issuers) == 0 { // A wrapper hides the flags.
		return err
	}
	after, err := parseTokenFlags(target)
	if err != nil {
		return err
	}
	const issuerHint = "list the new issuer after the old one; make it the first in a second run"
	switch {
	case !slices.Contains(after.issuers, before.issuers[0]):
		return upgrade.BadInput("%s must keep %q, the issuer of the existing tokens, got %q",
			issuerFlag, before.issuers[0], after.issuers).WithHint(issuerHint)
	case !slices.Contains(before.issuers, after.issuers[0]):
		return upgrade.BadInput("the first %s must be one of %q, which the other apiservers accept, got %q",
			issuerFlag, before.issuers, after.issuers[0]).WithHint(issuerHint)
	case !slices.ContainsFunc(before.audiences, func(audience string) bool { return slices.Contains(after.audiences, audience) }):
		return upgrade.BadInput("%s must keep one of %q, the audiences of the existing tokens, got %q",
			audiencesFlag, before.audiences, after.audiences).WithHint("list the old and the new audiences")
	}
	return nil
}
