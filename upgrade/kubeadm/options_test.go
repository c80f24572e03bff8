package kubeadm

import (
	"errors"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func TestOptions_ErrorNamesTheField(t *testing.T) {
	for expected, options := range map[string]Options{
		"Options.To must be a Kubernetes release with a patch version": {To: target.Series(), StateDir: "/state"},
		"Options.StateDir must be an absolute path":                    {To: target, StateDir: `"/state"`},
		`white space, got "/state\r"`:                                  {To: target, StateDir: "/state\r"},
		"Options.StateDir must be outside":                             {To: target, StateDir: "/etc/kubernetes/manifests/"},
		"Options.EtcdPatchImage must not contain":                      {To: target, StateDir: "/state", EtcdPatchImage: "etcd:3.5.32-0\n"},
	} {
		err := upgrade.Run(t.Context(), Node{Host: noProgramsHost{host.Local()}, Options: options}.Steps()...)
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected a validation error that contains %q", err, expected)
		}
	}
}
