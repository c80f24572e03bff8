package k3s

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const copyTimeout = 10 * time.Minute

// newStageStep returns the step that copies the new binary into the directory of the installed one, and runs it there
// with --version. Every machine is staged before any is restarted.
func (m machine) newStageStep() upgrade.Step {
	t := slot{recipe: m.recipe, index: m.index}
	return steputil.NewStep(steputil.StepSpec{
		Name: fmt.Sprintf(stepStage, m.Name), Node: m.Name,
		Next: bind(t, withDiscovery(machine.stageRelease)), Cleanup: bind(t, withDiscovery(machine.removeStagedBinary)),
	})
}

// stagedPath contains the run ID, because the file is written before the run holds the cluster lock.
func (m machine) stagedPath(s upgrade.State) string {
	return path.Join(path.Dir(m.Path), fmt.Sprintf(stagedFileFormat, path.Base(m.Path), s.RunID))
}

func (m machine) stageRelease(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if m.Install != nil {
		_, err := m.verifyStagedRelease(ctx, s, false)
		return upgrade.Done("Upgrade.Install installs %s", m.To), err
	}
	source, err := m.selectBinary(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	// No copy is needed if the installed binary is already the new one.
	attempt, _ := s.Attempt(actionStage)
	filePath, isCopied := m.Path, attempt.Outcome == upgrade.OutcomeReturned
	if isCopied {
		filePath = m.stagedPath(s)
	}
	switch digest, err := m.computeDigest(ctx, filePath); {
	case err != nil:
		return upgrade.Decision{}, err
	case digest != source.SHA256 && isCopied:
		return upgrade.Decision{}, upgrade.Invalidf(ReasonWrongBinary,
			"SHA-256 of %s on %s is %q, expected %s", filePath, m.Name, digest, source.SHA256)
	case digest != source.SHA256:
		return upgrade.Do(upgrade.Action{
			ID: actionStage, Summary: "copy " + source.Path + " to " + m.stagedPath(s), Repeatable: true, Timeout: copyTimeout,
			Run: func(ctx context.Context) error { return m.copyBinary(ctx, source.Path, m.stagedPath(s)) },
		}), nil
	}
	if decision, err := m.stageImages(ctx, s, source); err != nil || !decision.IsDone() {
		return decision, err
	}
	_, err = m.verifyStagedRelease(ctx, s, !isCopied)
	return upgrade.Done("%s has version %s", filePath, m.To), err
}

func copyFile(ctx context.Context, from host.Host, sourcePath string, to host.Host, targetPath string, mode fs.FileMode) error {
	file, err := from.Open(ctx, sourcePath)
	if err != nil {
		return err
	}
	defer file.Close()
	return to.WriteFile(ctx, targetPath, file, host.WriteOptions{Mode: mode})
}

func (m machine) copyBinary(ctx context.Context, sourcePath, stagedPath string) error {
	if err := copyFile(ctx, host.Local(), sourcePath, m.Host, stagedPath, 0o755); err != nil {
		return err
	}
	if _, err := m.Host.Stat(ctx, "/sys/fs/selinux/enforce"); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// A new file has the SELinux label of its directory, and the swap keeps it.
	_, err := m.Host.Run(ctx, host.Command{Path: "chcon", Args: []string{"--reference=" + m.Path, stagedPath}})
	return err
}

// stageImages copies the archive of images to the directory from which the machine imports them.
// The name contains the version, so that the archive of the old release remains for a rollback.
func (m machine) stageImages(ctx context.Context, s upgrade.State, source Binary) (upgrade.Decision, error) {
	if source.ImagesPath == "" || !m.installation.HasNode() {
		return upgrade.Done("no images are staged"), nil
	}
	directory := path.Join(m.DataDir, "agent/images")
	archivePath := path.Join(directory, fmt.Sprintf(imagesFileFormat, m.To, filepath.Base(source.ImagesPath)))
	switch digest, err := m.computeDigest(ctx, archivePath); {
	case err != nil || digest == source.ImagesSHA256:
		return upgrade.Done("%s is staged", archivePath), err
	case s.Returned(actionStageImages):
		return upgrade.Decision{}, m.newModifiedFileError(archivePath, source.ImagesSHA256)
	}
	return upgrade.Do(upgrade.Action{
		ID: actionStageImages, Summary: "copy " + source.ImagesPath + " to " + archivePath, Repeatable: true, Timeout: copyTimeout,
		Run: func(ctx context.Context) error {
			if err := m.Host.MkdirAll(ctx, directory); err != nil {
				return err
			}
			return copyFile(ctx, host.Local(), source.ImagesPath, m.Host, archivePath, 0)
		},
	}), nil
}

// verifyStagedRelease checks that the new release can replace the installed one, and returns its exact version.
// isInstalled means that the new binary is already at Path.
func (m machine) verifyStagedRelease(ctx context.Context, s upgrade.State, isInstalled bool) (skew.Version, error) {
	installed, err := m.readBinaryVersion(ctx, m.Path)
	target := installed
	switch {
	case err != nil:
	case m.Install != nil:
		target = m.To
	case !isInstalled:
		target, err = m.readBinaryVersion(ctx, m.stagedPath(s))
	}
	switch {
	case err != nil:
		return target, err
	case !target.Matches(m.To):
		return target, upgrade.Invalidf(ReasonWrongBinary, "--version of the new binary prints %s, expected %s", target, m.To)
	case m.Install == nil && !isInstalled:
		source, err := m.selectBinary(ctx)
		if err == nil {
			err = m.checkDataDirectory(ctx, source)
		}
		if err != nil {
			return target, err
		}
	}
	return target, checkBuildOrder(m.Policy, installed, target)
}

// readBinaryVersion runs filePath on the machine with --version.
func (m machine) readBinaryVersion(ctx context.Context, filePath string) (skew.Version, error) {
	output, err := m.Host.Run(ctx, host.Command{Path: filePath, Args: []string{"--version"}})
	if host.Answered(err) {
		return skew.Version{}, upgrade.Invalidf(ReasonWrongBinary, "%s does not run on %s: %w", filePath, m.Name, err)
	} else if err != nil {
		return skew.Version{}, err
	}
	return parseVersionBanner(string(output))
}

// parseVersionBanner parses "NAME version v1.34.3+k3s1 (COMMIT)", where NAME is that of the file that was run.
func parseVersionBanner(output string) (skew.Version, error) {
	firstLine, _, _ := strings.Cut(output, "\n")
	_, rest, _ := strings.CutLast(firstLine, " version ")
	text, _, _ := strings.Cut(rest, " ")
	version, err := skew.ParseKubernetes(text)
	if err != nil {
		return version, upgrade.Invalidf(ReasonWrongBinary, "--version prints %.100q, expected the version of k3s or RKE2", firstLine)
	}
	return version, nil
}

func (m machine) removeStagedBinary(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	stagedPath := m.stagedPath(s)
	if _, err := m.Host.Stat(ctx, stagedPath); errors.Is(err, fs.ErrNotExist) {
		return upgrade.Done("no staged binary remains"), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRemoveStaged, Summary: "remove " + stagedPath, Repeatable: true,
		Run: func(ctx context.Context) error { return m.Host.RemoveAll(ctx, stagedPath) },
	}), nil
}
