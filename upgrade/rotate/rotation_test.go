package rotate

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

func TestRotation_RejectsInvalidFields(t *testing.T) {
	for expected, rotation := range map[string]Rotation{
		"Rotation.Credentials must not be empty":  {},
		`got "etcd"`:                              {Credentials: []Credential{"etcd"}},
		`got "ca" twice`:                          {Credentials: []Credential{ClusterCA, ClusterCA}},
		`got "finish"`:                            {Credentials: []Credential{ClusterCA}, Phase: "finish"},
		"Rolling.ControlPlanes must not be empty": {Credentials: []Credential{ClusterCA}},
	} {
		if err := upgrade.Run(t.Context(), rotation.Steps()...); !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected BadInput with %q, got %v", expected, err)
		}
	}
}

// recordHost has one record, of [ClusterCA], or none if content is empty.
type recordHost struct {
	host.Host
	content string
}

func (h recordHost) Open(_ context.Context, filePath string) (io.ReadCloser, error) {
	if h.content == "" || filePath != rotationstate.RecordPath(string(ClusterCA)) {
		return nil, fs.ErrNotExist
	}
	return io.NopCloser(strings.NewReader(h.content)), nil
}

func (h recordHost) ReadDir(context.Context, string) ([]host.File, error) {
	if h.content == "" {
		return nil, fs.ErrNotExist
	}
	return []host.File{{Name: ".etcd-ca.json"}, {Name: "ca.json"}}, nil
}

func TestCheckTransitions(t *testing.T) {
	format := func(state string) string { return `{"state": "` + state + `", "data": {"new.key": "secret"}}` }
	for _, test := range []struct {
		records    [2]string
		credential Credential
		phase      Phase
		// expectedError is part of the error, or empty.
		expectedError string
	}{
		{[2]string{}, ClusterCA, Start, ""},
		{[2]string{}, ClusterCA, Revert, "no rotation of ca"},
		{[2]string{"", format("starting")}, ClusterCA, Revert, ""},
		{[2]string{"", format("starting")}, ClusterCA, Complete, "is starting"},
		{[2]string{format("started"), format("started")}, ClusterCA, Start, ""},
		{[2]string{"", format("started")}, EtcdCA, Start, "a rotation of ca is in progress"},
		{[2]string{format("started"), format("completing")}, ClusterCA, Revert, "is completing"},
		{[2]string{format("reverting"), format("started")}, ClusterCA, Complete, "is reverting"},
		{[2]string{format("completing"), ""}, ClusterCA, Complete, ""},
		{[2]string{format("started"), `{"state": "started"}`}, ClusterCA, Complete, "cp2 belongs to another rotation"},
		{[2]string{format("paused"), ""}, ClusterCA, Start, "not a valid rotation record"},
		{[2]string{`{"data": secret`, ""}, ClusterCA, Start, "not a valid rotation record"},
	} {
		r := Rotation{Credentials: []Credential{test.credential}, Phase: test.phase, Rolling: kubeadm.Rolling{ControlPlanes: []kubeadm.Machine{
			{Name: "cp1", Host: recordHost{content: test.records[0]}}, {Name: "cp2", Host: recordHost{content: test.records[1]}},
		}}}
		err := r.checkTransitions(t.Context())
		if (err == nil) != (test.expectedError == "") ||
			err != nil && (!strings.Contains(err.Error(), test.expectedError) || strings.Contains(err.Error(), "secret")) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}
