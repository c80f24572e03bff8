// Package inventory reads the file that describes a kubeadm or k3s cluster, and connects to its machines.
package inventory

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
)

// MaxSize is the maximum size of an inventory file in bytes.
const MaxSize = 1 << 20

// File describes a cluster and its upgrade. Only an upgrade needs Version.
type File struct {
	Version        skew.Version `yaml:"version"`
	Kubeadm        string       `yaml:"kubeadm"`
	Via            []hop        `yaml:"via"`
	KubeadmConfig  string       `yaml:"kubeadmConfig"`
	StateDir       string       `yaml:"stateDir"`
	EtcdPatchImage string       `yaml:"etcdPatchImage"`
	MaxUnavailable int          `yaml:"maxUnavailable"`
	LeaveFirewall  bool         `yaml:"leaveFirewall"`
	ControlPlanes  []node       `yaml:"controlPlanes"`
	Workers        []node       `yaml:"workers"`
	SSH            sshOptions   `yaml:"ssh"`
	OnNode         nodeScripts  `yaml:"onNode"`
	Here           localScripts `yaml:"here"`
}

// hop is an intermediate release.
type hop struct {
	Version        skew.Version
	Kubeadm        string
	InstallKubelet string `yaml:"installKubelet"`
}

type node struct{ Name, Address string }

type sshOptions struct {
	User, Key, Config string
	KnownHosts        string `yaml:"knownHosts"`
}

type nodeScripts struct {
	InstallKubelet string `yaml:"installKubelet"`
	RestartKubelet string `yaml:"restartKubelet"`
}

type localScripts struct {
	TakeOut string `yaml:"takeOut"`
	PutBack string `yaml:"putBack"`
	Gate    string `yaml:"gate"`
}

// Read reads the file, and resolves the local paths in it.
func Read(ctx context.Context, file string) (in File, err error) {
	text, err := host.ReadFile(ctx, host.Local(), file, MaxSize)
	if err == nil {
		in, err = parse(text)
	}
	err = cmp.Or(err, resolvePaths(file, append(in.SSH.listPaths(), &in.KubeadmConfig)...))
	return in, err
}

func (o *sshOptions) listPaths() []*string {
	if o.Config == "none" {
		return []*string{&o.Key, &o.KnownHosts}
	}
	return []*string{&o.Key, &o.KnownHosts, &o.Config}
}

// resolvePaths expands a leading "~/", and makes each relative path relative to the directory of file.
func resolvePaths(file string, paths ...*string) (err error) {
	for _, path := range paths {
		if rest, ok := strings.CutPrefix(*path, "~/"); ok {
			home, homeErr := os.UserHomeDir()
			*path, err = filepath.Join(home, rest), cmp.Or(err, homeErr)
		} else if *path != "" && !filepath.IsAbs(*path) {
			*path = filepath.Join(filepath.Dir(file), *path)
		}
	}
	return err
}

func parse(text []byte) (in File, err error) {
	err = decode(text, &in)
	return in, err
}

// decode reads one YAML document, without unknown fields, into the struct that result points to.
func decode(text []byte, result any) (err error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	for err = decoder.Decode(result); err == nil; {
		var extraDocument any
		if err = decoder.Decode(&extraDocument); extraDocument != nil {
			return errors.New("expected one YAML document, got more")
		}
	}
	if !errors.Is(err, io.EOF) {
		return rewriteTypeError(err, reflect.TypeOf(result))
	}
	return rejectTags(text)
}

// rejectTags fails if valid YAML has a tag: the decoder drops the "!" of `gate: ! command`, without an error.
// To find a tag it replaces "!" with "@", which is plain text wherever "!" is, and a syntax error in place of a tag.
func rejectTags(text []byte) error {
	err := yaml.Unmarshal(bytes.ReplaceAll(text, []byte("!"), []byte("@")), new(yaml.Node))
	if err == nil {
		return nil
	}
	line := cmp.Or(regexp.MustCompile(`line \d+`).FindString(err.Error()), "line 1")
	return fmt.Errorf(`%s: YAML reads a leading "!" as a tag and drops it; put the whole value in quotes`, line)
}
