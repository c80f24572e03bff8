package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/fenceagent"
	"github.com/quorate-go/quorate/eviction/redfish"
	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade/host"
)

const maxFileSize = 4 << 20

// fencersFile is the file of --fencers. The files that it names are read for each operation, so a mounted Secret can change.
type fencersFile struct {
	ConfirmDelay time.Duration `yaml:"confirmDelay"`
	Nodes        map[string]device

	directory string
}

// device has exactly one of its fields.
type device struct {
	Redfish *struct {
		URL, Username, UUID string
		PasswordFile        string `yaml:"passwordFile"`
		CAFile              string `yaml:"caFile"`
		InsecureSkipVerify  bool   `yaml:"insecureSkipVerify"`
	}
	Agent *struct {
		Program     string
		Options     map[string]string
		OptionFiles map[string]string `yaml:"optionFiles"`
	}
}

func readFencersFile(ctx context.Context, path string) (fencersFile, error) {
	file := fencersFile{directory: filepath.Dir(path)}
	text, err := host.ReadFile(ctx, host.Local(), path, maxFileSize)
	if err != nil {
		return file, err
	}
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&file); err != nil && !errors.Is(err, io.EOF) {
		return file, err
	}
	if len(file.Nodes) == 0 || file.ConfirmDelay < 0 {
		return file, fmt.Errorf("nodes must not be empty and confirmDelay not negative, got %d nodes and %v", len(file.Nodes), file.ConfirmDelay)
	}
	nodesByTarget := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(file.Nodes)) {
		target, err := file.describeTarget(ctx, eviction.Machine{Name: name})
		if other, isDuplicate := nodesByTarget[target]; err == nil && isDuplicate {
			err = fmt.Errorf("it has the same device as node %s", other)
		}
		if err != nil {
			return file, fmt.Errorf("node %s: %w", name, err)
		}
		nodesByTarget[target] = name
	}
	return file, nil
}

// describeTarget validates the device of m, and returns a key that is equal for a copy of it. The key may hold secrets.
func (f fencersFile) describeTarget(ctx context.Context, m eviction.Machine) (string, error) {
	switch d := f.Nodes[m.Name]; {
	case (d.Redfish == nil) == (d.Agent == nil):
		return "", errors.New("exactly one of redfish and agent is required")
	case d.Redfish != nil:
		bmc, err := f.lookUpBMC(ctx, m)
		return strings.TrimSuffix(bmc.URL, "/"), cmp.Or(err, bmc.Validate())
	}
	agent, err := f.lookUpAgent(ctx, m)
	return fmt.Sprint(agent), err
}

// newFencing returns the IsOff and PowerOff of the file's nodes.
func (f fencersFile) newFencing() (eviction.Fencer, func(context.Context, eviction.Machine) error) {
	bmcs := &redfish.Fencer{Lookup: f.lookUpBMC, ConfirmDelay: f.ConfirmDelay}
	agents := &fenceagent.Fencer{Lookup: f.lookUpAgent, ConfirmDelay: f.ConfirmDelay}
	isOff := func(ctx context.Context, m eviction.Machine) (eviction.Proof, error) {
		if f.Nodes[m.Name].Redfish != nil {
			return bmcs.IsOff(ctx, m)
		}
		return agents.IsOff(ctx, m)
	}
	return isOff, func(ctx context.Context, m eviction.Machine) error {
		if f.Nodes[m.Name].Redfish != nil {
			return bmcs.PowerOff(ctx, m)
		}
		return agents.PowerOff(ctx, m)
	}
}

func (f fencersFile) lookUpBMC(ctx context.Context, m eviction.Machine) (bmc redfish.BMC, err error) {
	d := f.Nodes[m.Name].Redfish
	bmc = redfish.BMC{URL: d.URL, Username: d.Username, UUID: d.UUID, TLS: &tls.Config{InsecureSkipVerify: d.InsecureSkipVerify}}
	if bmc.Password, err = f.readText(ctx, "passwordFile", d.PasswordFile); err != nil || d.CAFile == "" {
		return bmc, err
	}
	certificates, err := f.readText(ctx, "caFile", d.CAFile)
	if bmc.TLS.RootCAs = x509.NewCertPool(); err == nil && !bmc.TLS.RootCAs.AppendCertsFromPEM([]byte(certificates)) {
		err = fmt.Errorf("caFile %s contains no certificate in PEM format", d.CAFile)
	}
	return bmc, err
}

func (f fencersFile) lookUpAgent(ctx context.Context, m eviction.Machine) (agent fenceagent.Agent, err error) {
	d := f.Nodes[m.Name].Agent
	if d == nil {
		return agent, errors.New("the file of --fencers does not list the node")
	}
	agent = fenceagent.Agent{Program: d.Program, Options: map[string]string{}}
	maps.Copy(agent.Options, d.Options)
	for name, path := range d.OptionFiles {
		if agent.Options[name], err = f.readText(ctx, "optionFiles."+name, path); err != nil {
			break
		}
	}
	return agent, err
}

// readText returns the content of the file that field names, without a byte order mark and final line breaks.
func (f fencersFile) readText(ctx context.Context, field, path string) (string, error) {
	if path == "" {
		return "", fmt.Errorf("%s is required", field)
	} else if !filepath.IsAbs(path) {
		path = filepath.Join(f.directory, path)
	}
	data, err := host.ReadFile(ctx, host.Local(), path, maxFileSize)
	if err != nil {
		return "", fmt.Errorf("%s: %w", field, err)
	}
	return strings.TrimRight(string(textfile.Decode(data)), "\r\n"), nil
}
