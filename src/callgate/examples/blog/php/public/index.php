<?php
// The reader's page: a question goes to callgate, and the answer comes back as text.

declare(strict_types=1);

require __DIR__ . '/../callgate.php';

function field(string $name): string
{
    return is_string($_POST[$name] ?? null) ? trim($_POST[$name]) : '';
}

function ask(string $question): string
{
    $callgate = new Callgate(setting('CALLGATE_URL'), setting('CALLGATE_KEY_ID'), setting('CALLGATE_KEY_SECRET'));
    $address = $_SERVER['REMOTE_ADDR'];
    $request = ['message' => $question, 'user' => ['id' => "guest $address", 'ip' => $address]];
    // The same form, sent twice, is one run.
    $idempotencyKey = hash('sha256', implode("\n", [field('form'), $address, $question]));
    try {
        $run = $callgate->request('POST', '/v1/runs', $request, $idempotencyKey);
    } catch (RuntimeException $error) {
        error_log($error->getMessage());
        $run = ['status' => 'failed'];
    }
    return match ($run['status']) {
        'done' => $run['text'],
        'waiting' => $run['reason'],
        'running' => 'The answer is on its way. Reload the page in a moment.',
        default => 'Sorry, there is no answer just now.',
    };
}

$question = field('question');
$answer = $question === '' ? '' : ask($question);
header("Content-Security-Policy: default-src 'none'; form-action 'self'");
?>
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Ask the blog</title>
<form method="post">
    <input type="hidden" name="form" value="<?= bin2hex(random_bytes(16)) ?>">
    <label>Your question <input name="question" value="<?= htmlspecialchars($question) ?>" size="40" required></label>
    <button>Ask</button>
</form>
<?php // A model may repeat a post's <script>, so its text never goes in as it is. ?>
<p id="answer"><?= nl2br(htmlspecialchars($answer)) ?></p>
</html>
